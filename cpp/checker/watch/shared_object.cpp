#include "checker/watch/shared_object.h"

#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <mutex>

namespace check {
namespace {

// As the loader has left it.
int protection_of(uintptr_t page, uintptr_t page_size) {
    Dl_info library;
    link_map* map = nullptr;
    if (!dladdr1(reinterpret_cast<void*>(page), &library, reinterpret_cast<void**>(&map),
                 RTLD_DL_LINKMAP))
        throw std::runtime_error("it is not where the loader says");
    const auto* file = static_cast<const ElfW(Ehdr)*>(library.dli_fbase);
    const auto* parts =
        reinterpret_cast<const ElfW(Phdr)*>(static_cast<char*>(library.dli_fbase) + file->e_phoff);
    int protection = PROT_READ;
    for (const ElfW(Phdr)* part = parts; part != parts + file->e_phnum; ++part) {
        const uintptr_t begin = map->l_addr + part->p_vaddr, end = begin + part->p_memsz;
        if (page + page_size <= begin || page >= end) continue;
        if (part->p_type == PT_GNU_RELRO && page + page_size <= end) return PROT_READ;
        if (part->p_type == PT_LOAD && part->p_flags & PF_W) protection |= PROT_WRITE;
        if (part->p_type == PT_LOAD && part->p_flags & PF_X) protection |= PROT_EXEC;
    }
    return protection;
}

// Each turn finds another of the function's names.
void replace_export(const Replacement& replacement) {
    Dl_info library;
    ElfW(Sym)* symbol = nullptr;
    while (dladdr1(replacement.original, &library, reinterpret_cast<void**>(&symbol),
                   RTLD_DL_SYMENT) &&
           library.dli_saddr == replacement.original && symbol->st_shndx != SHN_UNDEF) {
        overwrite(&symbol->st_value,
                  symbol->st_value + uintptr_t(replacement.ours) - uintptr_t(replacement.original));
    }
}

std::vector<std::string> loaded_libraries() {
    std::vector<std::string> paths;
    const auto add = [](dl_phdr_info* library, size_t, void* paths) {
        static_cast<std::vector<std::string>*>(paths)->emplace_back(library->dlpi_name);
        return 0;
    };
    dl_iterate_phdr(add, &paths);
    return paths;
}

}  // namespace

void overwrite(void* word, uintptr_t value) {
    const uintptr_t size = getpagesize(), page = uintptr_t(word) / size * size;
    const int protection = protection_of(page, size);
    static std::mutex mutex;
    const std::lock_guard lock(mutex);
    if (mprotect(reinterpret_cast<void*>(page), size, protection | PROT_WRITE))
        throw std::runtime_error("it cannot be changed in memory");
    __atomic_store_n(static_cast<uintptr_t*>(word), value, __ATOMIC_RELEASE);
    mprotect(reinterpret_cast<void*>(page), size, protection);
}

SharedObject::SharedObject(const std::string& path)
    : handle_(dlopen(path.empty() ? nullptr : path.c_str(), RTLD_LAZY | RTLD_NOLOAD)) {
    if (!handle_) throw std::runtime_error(path + " is not loaded");
}

size_t SharedObject::redirect(const std::function<void*(const char*)>& replacement) const {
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
                overwrite(reinterpret_cast<void*>(map->l_addr + import.r_offset),
                          uintptr_t(function));
                ++count;
            }
        }
    }
    return count;
}

std::vector<std::string> replace_everywhere(const std::vector<Replacement>& replacements) {
    for (const Replacement& each : replacements) replace_export(each);
    const auto ours = [&](const char* symbol) -> void* {
        for (const Replacement& each : replacements) {
            if (!std::strcmp(symbol, each.symbol)) return each.ours;
        }
        return nullptr;
    };
    Dl_info this_module;
    dladdr(reinterpret_cast<void*>(overwrite), &this_module);
    std::vector<std::string> failures;
    for (const std::string& path : loaded_libraries()) {
        const bool is_the_kernels = !path.empty() && path.find('/') == path.npos;
        if (path == this_module.dli_fname || is_the_kernels) continue;
        try {
            SharedObject(path).redirect(ours);
        } catch (const std::runtime_error& error) {
            failures.push_back(path + ": " + error.what());
        }
    }
    return failures;
}

}  // namespace check
