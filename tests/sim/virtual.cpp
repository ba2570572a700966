// Virtual memory. A chunk is a memfd, so that two mappings of it hold the same bytes.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "state.h"

using namespace sim;

namespace {

constexpr size_t granularity = 2 << 20;

struct Chunk {
    int file, device;
    size_t size;
};

auto& chunks = *new std::map<CUmemGenericAllocationHandle, Chunk>;
auto& mappings = *new std::map<uintptr_t, Chunk>;
// A reservation's block has the size of its accessible part, which must be at its start.
auto& reservations = *new std::map<uintptr_t, size_t>;

void require_whole_pages(size_t bits) {
    if (bits % granularity) violate("not a multiple of the granularity", CUDA_ERROR_INVALID_VALUE);
}

Block& reservation_of(uintptr_t address, size_t size) {
    require_whole_pages(size);
    auto next = reservations.upper_bound(address);
    if (next == reservations.begin() ||
        address + size > std::prev(next)->first + std::prev(next)->second) {
        violate("the addresses are not reserved", CUDA_ERROR_INVALID_VALUE);
    }
    return *blocks.at(std::prev(next)->first);
}

}  // namespace

long sim::virtual_objects() { return chunks.size() + mappings.size() + reservations.size(); }

extern "C" {

CUresult cuMemGetAllocationGranularity(size_t* out, const CUmemAllocationProp*, CUmemAllocationGranularity_flags)
    API(*out = granularity)

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t size, size_t, CUdeviceptr, unsigned long long) API(
    require_whole_pages(size);
    void* data = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (data == MAP_FAILED) throw CUDA_ERROR_OUT_OF_MEMORY;
    reservations[*address = uintptr_t(data)] = size;
    blocks[*address].reset(new Block{Block::reserved, 0, static_cast<char*>(data), 0});
    blocks[*address]->mapped_bytes = size)

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) API(
    auto found = reservations.find(address);
    if (found == reservations.end() || found->second != size) violate("no such reservation", CUDA_ERROR_INVALID_VALUE);
    if (mappings.count(address)) violate("the addresses are still mapped", CUDA_ERROR_INVALID_VALUE);
    reservations.erase(found);
    blocks.erase(address))

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size, const CUmemAllocationProp* properties,
                     unsigned long long) API(
    unsafe_call();
    require_whole_pages(size);
    const int device = properties->location.id;
    if (size > device_bytes - used[device]) throw CUDA_ERROR_OUT_OF_MEMORY;
    used[device] += size;
    chunks[*handle = ++last_id] = {new_file(size), device, size})

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) API(
    unsafe_call();
    auto node = chunks.extract(handle);
    if (!node) violate("no such chunk", CUDA_ERROR_INVALID_VALUE);
    used[node.mapped().device] -= node.mapped().size;
    close(node.mapped().file))

CUresult cuMemExportToShareableHandle(void* out, CUmemGenericAllocationHandle handle, CUmemAllocationHandleType,
                                      unsigned long long) API(
    // Each export is a file description of its own, as the driver's are.
    const std::string path = "/proc/self/fd/" + std::to_string(chunks.at(handle).file);
    *static_cast<int*>(out) = open(path.c_str(), O_RDWR | O_CLOEXEC))

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* descriptor,
                                        CUmemAllocationHandleType) API(
    unsafe_call();
    const int file = fcntl(int(intptr_t(descriptor)), F_DUPFD_CLOEXEC, 0), device = current_context()->device;
    const size_t size = lseek(file, 0, SEEK_END);
    used[device] += size;
    chunks[*handle = ++last_id] = {file, device, size})

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long) API(
    const Chunk& chunk = chunks.at(handle);
    reservation_of(address, size).device = chunk.device;
    if (offset || size != chunk.size || !mappings.emplace(address, chunk).second) {
        violate("a chunk maps whole, and onto free addresses", CUDA_ERROR_INVALID_VALUE);
    }
    mmap(reinterpret_cast<void*>(address), size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, chunk.file, 0))

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc*, size_t) API(
    Block& block = reservation_of(address, size);
    if (address != uintptr_t(block.data) + block.size) violate("a hole has no access", CUDA_ERROR_INVALID_VALUE);
    block.size += size)

CUresult cuMemUnmap(CUdeviceptr address, size_t size) API(
    unsafe_call();
    Block& block = reservation_of(address, size);
    auto node = mappings.extract(address);
    if (!node || node.mapped().size != size) violate("no such mapping", CUDA_ERROR_INVALID_VALUE);
    for (const Block::Access& access : block.accesses) {
        if (access.tick > access.stream->seen_by_host && access.touch.address + access.touch.size > address) {
            note_violation("race: memory is unmapped under a stream's work");
        }
    }
    block.size = std::min<size_t>(block.size, address - uintptr_t(block.data)))
}
