#include "_check/watch/library.h"

#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

namespace check {
namespace {

void overwrite(uintptr_t slot, void* function) {
    const uintptr_t page = getpagesize();
    if (mprotect(reinterpret_cast<void*>(slot / page * page), page, PROT_READ | PROT_WRITE))
        throw std::runtime_error("it cannot be changed in memory");
    *reinterpret_cast<void**>(slot) = function;
}

}  // namespace

Library::Library(const std::string& path)
    : handle_(dlopen(path.empty() ? nullptr : path.c_str(), RTLD_LAZY | RTLD_NOLOAD)) {
    if (!handle_) throw std::runtime_error(path + " is not loaded");
}

size_t Library::redirect(const std::function<void*(const char*)>& replacement) const {
    link_map* map = nullptr;
    if (dlinfo(handle_, RTLD_DI_LINKMAP, &map)) return 0;
    uintptr_t entries[DT_NUM] = {};
    for (const ElfW(Dyn)* entry = map->l_ld; entry->d_tag != DT_NULL; ++entry) {
        if (entry->d_tag < DT_NUM) entries[entry->d_tag] = entry->d_un.d_val;
    }
    // Some loaders make these absolute, and some leave them.
    const auto table = [&](int tag) {
        return entries[tag] + (entries[tag] < map->l_addr ? map->l_addr : 0);
    };
    const auto* symbols = reinterpret_cast<const ElfW(Sym)*>(table(DT_SYMTAB));
    const auto* names = reinterpret_cast<const char*>(table(DT_STRTAB));
    size_t count = 0;
    for (const auto& [tag, size] : {std::pair(DT_JMPREL, DT_PLTRELSZ), {DT_RELA, DT_RELASZ}}) {
        const auto* imports = reinterpret_cast<const ElfW(Rela)*>(table(tag));
        for (size_t index = 0; index < entries[size] / sizeof *imports; ++index) {
            const ElfW(Rela) & import = imports[index];
            const ElfW(Sym) & symbol = symbols[ELF64_R_SYM(import.r_info)];
            if (!symbol.st_name || symbol.st_shndx != SHN_UNDEF || import.r_addend) continue;
            // A variable, which the library may have changed; or a function that everyone, we too,
            // reaches through this slot, since a program that is not relocatable took its address.
            if (ELF64_R_TYPE(import.r_info) == R_X86_64_64 || symbol.st_value) continue;
            if (void* function = replacement(names + symbol.st_name)) {
                overwrite(map->l_addr + import.r_offset, function);
                ++count;
            }
        }
    }
    return count;
}

}  // namespace check
