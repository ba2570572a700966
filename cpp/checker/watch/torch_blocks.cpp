// The blocks of torch's caching allocators. The one for the GPU reports each to its profiler, by a
// function in another of its libraries, and we step into that call. torch's own trace hooks give no
// size, and take the GIL under the allocator's lock. The one for pinned memory reports nothing, so
// we step into its allocate(), and see a block end only when the next one takes its place.
#include "checker/watch/shared_object.h"
#include "checker/watch/watch.h"

namespace check {
namespace {

// These three are c10's.
struct Device {
    int8_t type, index;
};
struct Stream {
    Device device;
    int64_t id;
};
struct DataPtr {
    ~DataPtr() {}  // so that it is returned as torch's is
    void *data, *rest[3];
};

void (*original_report)(void*, int64_t, size_t, size_t, Device);
Stream (*current_stream)(int8_t device);
CUstream (*handle_of)(const Stream*);
DataPtr (*original_allocate)(void* allocator, size_t bytes);

void report(void* start, int64_t change, size_t allocated, size_t reserved, Device device) {
    static const Name pool = intern("torch");
    if (Watched::is_on && change > 0) {
        Block block{{key_of(start), key_of(start) + change}, pool, current_site()};
        const Stream stream = current_stream(device.index);
        block.reused_on = std::max(key_of(handle_of(&stream)), default_stream);
        note_torch_allocation(block.range);
        Watched()->allocate(std::move(block));
    } else if (Watched::is_on) {
        const Site site = current_site();
        Watched()->memory.free(key_of(start), pool, site);
    }
    original_report(start, change, allocated, reserved, device);
}

DataPtr allocate_pinned(void* allocator, size_t bytes) {
    static const Name pool = intern("torch's pinned pool");
    DataPtr memory = original_allocate(allocator, bytes);
    if (Watched::is_on && memory.data) {
        Block block{{key_of(memory.data), key_of(memory.data) + bytes}, pool, current_site()};
        discover(block.range.begin);
        Watched()->allocate(std::move(block));
    }
    return memory;
}

}  // namespace

// A name spells out its signature, so one that has changed is not found.
void watch_torch_blocks(const std::string& path) {
    const SharedObject library(path);
    library.find(current_stream, "_ZN3c104cuda20getCurrentCUDAStreamEa");
    library.find(handle_of, "_ZNK3c104cuda10CUDAStream6streamEv");
    library.redirect("_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE", original_report,
                     report);
}

// adapters/torch/check.py finds in torch's header that allocate() follows the two destructors.
void watch_torch_pinned_blocks(const std::string& path) {
    if (original_allocate) return;
    constexpr int8_t cuda = 1;
    void*** (*allocator_for)(int8_t device_type);
    SharedObject(path).find(allocator_for, "_ZN2at16getHostAllocatorEN3c1010DeviceTypeE");
    void*** const allocator = allocator_for(cuda);
    if (!allocator) throw std::runtime_error("it has no allocator for them");
    void*& slot = (*allocator)[2];
    original_allocate = reinterpret_cast<decltype(original_allocate)>(slot);
    overwrite(&slot, key_of(allocate_pinned));
}

}  // namespace check
