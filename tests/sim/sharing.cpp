// Pools that other processes can open.
//
// A shareable pool is a memfd in which no offset is used twice, so an importer that reads after
// the exporter's free sees the poison.
#include <fcntl.h>
#include <sys/mman.h>

#include <cstring>

#include "state.h"

using namespace sim;

namespace {

struct Exported {
    size_t offset, size;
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
