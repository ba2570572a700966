// Pools, blocks and events that other processes can open.
//
// A shareable pool is a memfd in which no offset is used twice, so an importer that reads after
// the exporter's free sees the poison.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "state.h"

using namespace sim;

namespace {

struct Exported {
    size_t offset, size;
};

// For a block, its size and a descriptor. For an event, its address.
struct IpcHandle {
    size_t process, size, object;
};

}  // namespace

extern "C" {

CUresult cuMemPoolExportToShareableHandle(void* out, CUmemoryPool pool, CUmemAllocationHandleType,
                                          unsigned long long) API(
    if (pool->file < 0) throw CUDA_ERROR_INVALID_VALUE;
    pool->exported = true;
    *static_cast<int*>(out) = dup(pool->file))

CUresult cuMemPoolImportFromShareableHandle(CUmemoryPool* pool, void* handle, CUmemAllocationHandleType,
                                            unsigned long long) API(
    unsafe_call();
    *pool = new CUmemPoolHandle_st{0, fcntl(int(intptr_t(handle)), F_DUPFD_CLOEXEC, 0)})

CUresult cuMemPoolExportPointer(CUmemPoolPtrExportData* out, CUdeviceptr address) API(
    auto block = block_at(address);
    if (!block || block->freed || uintptr_t(block->data) != address || !block->source || !block->source->exported) {
        throw CUDA_ERROR_INVALID_VALUE;
    }
    const Exported exported{block->offset, block->size};
    std::memcpy(out, &exported, sizeof exported))

// The block moves into a file.
CUresult cuIpcGetMemHandle(CUipcMemHandle* out, CUdeviceptr address) API(
    auto block = block_at(address);
    const int file = new_file(block->size);
    if (write(file, block->data, block->size) < 0) throw CUDA_ERROR_OUT_OF_MEMORY;
    mmap(block->data, block->size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0);
    const IpcHandle handle{size_t(getpid()), block->size, size_t(file)};
    std::memcpy(&(*out = {}), &handle, sizeof handle))

CUresult cuIpcOpenMemHandle(CUdeviceptr* address, CUipcMemHandle given, unsigned) API(
    IpcHandle handle;
    std::memcpy(&handle, &given, sizeof handle);
    const std::string path = "/proc/" + std::to_string(handle.process) + "/fd/" + std::to_string(handle.object);
    const int file = open(path.c_str(), O_RDWR | O_CLOEXEC), device = current_context()->device;
    void* mapped = mmap(nullptr, handle.size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    blocks[*address = uintptr_t(mapped)].reset(new Block{Block::plain, device, static_cast<char*>(mapped), handle.size}))

CUresult cuIpcCloseMemHandle(CUdeviceptr address) API(
    wait_for(position(current_context()));
    blocks.erase(address))

// These two are only for the checker to see: such an event orders nothing here.
CUresult cuIpcGetEventHandle(CUipcEventHandle* out, CUevent event) API(
    const IpcHandle handle{size_t(getpid()), 0, uintptr_t(event)};
    std::memcpy(&(*out = {}), &handle, sizeof handle))

CUresult cuIpcOpenEventHandle(CUevent* event, CUipcEventHandle) API(
    *event = new CUevent_st{current_context()};
    ++live_events)

// As on a GPU, a second import gives the same address, and one free ends both.
CUresult cuMemPoolImportPointer(CUdeviceptr* address, CUmemoryPool pool, CUmemPoolPtrExportData* data) API(
    unsafe_call();
    Exported exported;
    std::memcpy(&exported, data, sizeof exported);
    for (auto& [start, block] : blocks) {
        if (block->source == pool && block->offset == exported.offset && !block->freed) return void(*address = start);
    }
    void* mapped = mmap(nullptr, exported.size, PROT_READ | PROT_WRITE, MAP_SHARED, pool->file, exported.offset);
    auto& block = blocks[*address = uintptr_t(mapped)];
    block.reset(new Block{Block::imported, pool->device, static_cast<char*>(mapped), exported.size});
    block->source = pool;
    block->offset = exported.offset;
    used[pool->device] += exported.size)
}
