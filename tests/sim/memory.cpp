// Allocation and pointer queries.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "state.h"

using namespace sim;

namespace {

uintptr_t allocate(Block::Kind kind, int device, size_t size, CUmemoryPool pool = nullptr) {
    unsafe_call();
    if (!size) throw CUDA_ERROR_INVALID_VALUE;
    if (size + (pool ? 0 : withheld_on(device)) > device_bytes - used[device]) throw CUDA_ERROR_OUT_OF_MEMORY;
    const int file = pool ? pool->file : -1;
    const size_t offset =
        file < 0 ? 0
                 : std::exchange(pool->next_offset, (pool->next_offset + size + 65535) & ~65535ul);
    const int sharing = file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
    void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, sharing | MAP_NORESERVE, file, offset);
    if (data == MAP_FAILED) throw CUDA_ERROR_OUT_OF_MEMORY;
    used[device] += size;
    blocks[uintptr_t(data)].reset(new Block{kind, device, static_cast<char*>(data), size});
    blocks[uintptr_t(data)]->source = pool;
    blocks[uintptr_t(data)]->offset = offset;
    return uintptr_t(data);
}

std::shared_ptr<Block> to_free(uintptr_t address) {
    unsafe_call();
    auto block = block_at(address);
    if (!block || block->freed || uintptr_t(block->data) != address) {
        violate("freeing what is not a live block", CUDA_ERROR_INVALID_VALUE);
    }
    return block;
}

// The addresses of the latest frees stay mapped, so that a late use is not taken for a new block's.
void retire(const std::shared_ptr<Block>& block) {
    static auto& quarantine = *new std::deque<uintptr_t>;
    block->freed = true;
    used[block->device] -= block->size;
    quarantine.push_back(uintptr_t(block->data));
    if (quarantine.size() <= 256) return;
    blocks.erase(quarantine.front());
    quarantine.pop_front();
}

void free_now(uintptr_t address) {
    auto block = to_free(address);
    if (block->kind != Block::imported)
        wait_for(position(current_context()));  // as the driver does
    for (const Block::Access& access : block->accesses) {
        if (access.tick > access.stream->seen_by_host)
            note_violation("race: memory is freed under a stream's work");
    }
    retire(block);
}

CUstream outside_capture(CUstream handle) {
    CUstream stream = resolve(handle);
    if (stream->capture) invalidate(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    return stream;
}

void answer(CUpointer_attribute attribute, void* out, const Block* block) {
    const bool on_host =
        block && (block->kind == Block::pinned || block->kind == Block::registered);
    if (attribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) {
        *static_cast<unsigned*>(out) = !block    ? 0
                                       : on_host ? CU_MEMORYTYPE_HOST
                                                 : CU_MEMORYTYPE_DEVICE;
    } else if (attribute == CU_POINTER_ATTRIBUTE_IS_MANAGED) {
        *static_cast<bool*>(out) = block && block->kind == Block::managed;
    } else if (attribute == CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE) {
        *static_cast<bool*>(out) = block && block->kind == Block::plain;
    } else if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) {
        *static_cast<int*>(out) = block ? block->device : CU_DEVICE_INVALID;
    } else if (attribute == CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE) {
        *static_cast<CUmemoryPool*>(out) = block ? block->source : nullptr;
    } else if (attribute == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR) {
        if (block) *static_cast<void**>(out) = block->data;
    } else if (attribute == CU_POINTER_ATTRIBUTE_RANGE_SIZE) {
        if (block) *static_cast<size_t*>(out) = block->size;
    } else {
        throw CUDA_ERROR_NOT_SUPPORTED;
    }
}

}  // namespace

Block::~Block() {
    if (kind != registered) munmap(data, mapped_bytes);
}

size_t sim::withheld_on(int device) {
    size_t bytes = 0;
    for (const Withheld& each : withheld) bytes += each.device == device ? each.size : 0;
    return std::min(bytes, device_bytes - used[device]);
}

int sim::new_file(size_t size) {
    const int file = memfd_create("simulated GPU", MFD_CLOEXEC);
    if (file < 0 || ftruncate(file, size)) throw CUDA_ERROR_OUT_OF_MEMORY;
    return file;
}

extern "C" {

CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* properties) API(
    unsafe_call();
    if (has("NO_POOLS")) throw CUDA_ERROR_NOT_SUPPORTED;
    *pool = new CUmemPoolHandle_st{properties->location.id, properties->handleTypes ? new_file(size_t(1) << 40) : -1})

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool* pool, CUdevice device) API(
    if (has("NO_POOLS")) throw CUDA_ERROR_NOT_SUPPORTED;
    static std::map<int, CUmemoryPool> defaults;
    if (!defaults[device]) defaults[device] = new CUmemPoolHandle_st{device, -1};
    *pool = defaults[device])

CUresult cuMemPoolDestroy(CUmemoryPool pool) API(
    for (auto& [address, block] : blocks) {
        if (block->source != pool) continue;
        if (!block->freed) note_violation("a pool is destroyed before its blocks");
        block->source = nullptr;
    }
    if (pool->file >= 0) close(pool->file);
    delete pool)

CUresult cuMemPoolSetAccess(CUmemoryPool pool, const CUmemAccessDesc* grants, size_t count) API(
    if (has("NO_PEERS")) throw CUDA_ERROR_INVALID_DEVICE;
    while (count--) pool->peers.insert(grants[count].location.id))

CUresult cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute, void*) API()
CUresult cuMemPoolTrimTo(CUmemoryPool, size_t) API(unsafe_call())

// Pools here keep nothing, so they reserve what they use.
CUresult cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute, void* value) API(
    cuuint64_t bytes = 0;
    for (auto& [address, block] : blocks) {
        if (block->source == pool && !block->freed) bytes += block->size;
    }
    std::memcpy(value, &bytes, sizeof bytes))

// An allocation counts as a write, so another stream has to wait for it.
CUresult cuMemAllocFromPoolAsync(CUdeviceptr* address, size_t size, CUmemoryPool pool, CUstream handle) API(
    CUstream stream = outside_capture(handle);
    *address = allocate(Block::pool, pool->device, size, pool);
    enqueue(stream, {{{*address, size, true}}, [] { return true; }, {}, true}))

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream handle) API(
    CUstream stream = outside_capture(handle);
    auto block = to_free(address);
    const auto poison = [data = block->data, size = std::min<size_t>(block->size, 1 << 20)] {
        return std::memset(data, 0xDD, size), true;
    };
    enqueue(stream, {{{address, block->size, true}}, poison, {}, true});
    if (block->size >= 1 << 20) withheld.push_back({block->device, block->size, stream, stream->queued});
    retire(block))

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) API(
    *address = allocate(Block::plain, current_context()->device, size))

CUresult cuMemAllocManaged(CUdeviceptr* address, size_t size, unsigned) API(
    *address = allocate(Block::managed, current_context()->device, size))

CUresult cuMemHostAlloc(void** pointer, size_t size, unsigned) API(
    *pointer = reinterpret_cast<void*>(allocate(Block::pinned, current_context()->device, size)))

CUresult cuMemFree(CUdeviceptr address) API(free_now(address))
CUresult cuMemFreeHost(void* pointer) API(free_now(uintptr_t(pointer)))

CUresult cuMemHostRegister(void* pointer, size_t size, unsigned) API(
    blocks[uintptr_t(pointer)].reset(
        new Block{Block::registered, current_context()->device, static_cast<char*>(pointer), size}))

CUresult cuMemHostUnregister(void* pointer) API(
    wait_for(position(current_context()));
    blocks.erase(uintptr_t(pointer)))

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* pointer, unsigned) API(*address = uintptr_t(pointer))

CUresult cuMemGetAddressRange(CUdeviceptr* base, size_t* size, CUdeviceptr address) API(
    current_context();
    auto block = block_at(address);
    if (!block || block->freed) throw CUDA_ERROR_NOT_FOUND;
    *base = uintptr_t(block->data);
    *size = block->size)

CUresult cuMemGetInfo(size_t* free, size_t* total) API(
    *free = device_bytes - used[current_context()->device] - withheld_on(current_context()->device);
    *total = device_bytes)

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** out, CUdeviceptr address) API(
    auto block = block_at(address);
    for (unsigned i = 0; i < count; ++i) answer(attributes[i], out[i], block && !block->freed ? block.get() : nullptr))

CUresult cuPointerGetAttribute(void* out, CUpointer_attribute attribute, CUdeviceptr address) API(
    answer(attribute, out, block_at(address).get()))
}
