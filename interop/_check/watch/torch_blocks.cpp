// The blocks of torch's caching allocator. It reports each to its profiler, by a function in
// another of its libraries, and we step into that call. torch's own trace hooks give no size, and
// take the GIL under the allocator's lock.
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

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
        change > 0 ? engine->memory.allocate({range, pool, site})
                   : engine->memory.free(range.begin, pool, site);
    }
    original(start, change, allocated, reserved, device);
}

// Where the library keeps the address of the function that it imports.
Report** import_slot(const link_map& library) {
    uintptr_t entries[DT_NUM] = {};
    for (const ElfW(Dyn)* entry = library.l_ld; entry->d_tag != DT_NULL; ++entry) {
        if (entry->d_tag < DT_NUM) entries[entry->d_tag] = entry->d_un.d_val;
    }
    // Some loaders make these absolute, and some leave them.
    const auto table = [&](int tag) {
        return entries[tag] + (entries[tag] < library.l_addr ? library.l_addr : 0);
    };
    const auto* symbols = reinterpret_cast<const ElfW(Sym)*>(table(DT_SYMTAB));
    const auto* names = reinterpret_cast<const char*>(table(DT_STRTAB));
    for (const auto& [tag, size] : {std::pair(DT_JMPREL, DT_PLTRELSZ), {DT_RELA, DT_RELASZ}}) {
        const auto* imports = reinterpret_cast<const ElfW(Rela)*>(table(tag));
        for (size_t index = 0; index < entries[size] / sizeof *imports; ++index) {
            const ElfW(Rela) & import = imports[index];
            if (!std::strcmp(names + symbols[ELF64_R_SYM(import.r_info)].st_name, symbol))
                return reinterpret_cast<Report**>(library.l_addr + import.r_offset);
        }
    }
    return nullptr;
}

}  // namespace

void watch_torch_blocks(const std::string& path) {
    const Library library(path);
    library.find(original, symbol);
    link_map* map = nullptr;
    Report** slot = dlinfo(library.handle, RTLD_DI_LINKMAP, &map) ? nullptr : import_slot(*map);
    if (!slot) throw std::runtime_error("its allocator does not report them as we expect");
    const uintptr_t page = getpagesize();
    if (mprotect(reinterpret_cast<void*>(key_of(slot) / page * page), page, PROT_READ | PROT_WRITE))
        throw std::runtime_error(path + " cannot be changed in memory");
    *slot = report;
}

}  // namespace check
