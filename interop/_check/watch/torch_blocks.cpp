// The blocks of torch's caching allocator. It reports each to its profiler, by a function in
// another of its libraries, and we step into that call. torch's own trace hooks give no size, and
// take the GIL under the allocator's lock.
#include <cstring>
#include <stdexcept>

#include "_check/watch/library.h"
#include "_check/watch/watch.h"

namespace check {
namespace {

// The name spells out the signature, so one that has changed is not found.
constexpr const char* symbol = "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE";
struct Device {
    int8_t type, index;
};
using Report = void(void*, int64_t, size_t, size_t, Device);
Report* original = nullptr;

void report(void* start, int64_t change, size_t allocated, size_t reserved, Device device) {
    if (Watched::is_on) {
        static const Name pool = intern("torch");
        const Site site = current_site();
        const Range range{key_of(start), key_of(start) + change};
        if (change > 0) note_torch_allocation(range);
        const Watched engine;
        change > 0 ? engine->allocate({range, pool, site})
                   : engine->memory.free(range.begin, pool, site);
    }
    original(start, change, allocated, reserved, device);
}

}  // namespace

void watch_torch_blocks(const std::string& path) {
    const Library library(path);
    library.find(original, symbol);
    const auto ours = [](const char* name) {
        return std::strcmp(name, symbol) ? nullptr : reinterpret_cast<void*>(report);
    };
    if (!library.redirect(ours))
        throw std::runtime_error("its allocator does not report them as we expect");
}

}  // namespace check
