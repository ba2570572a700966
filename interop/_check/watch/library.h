#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace check {

// A shared library that the program has loaded.
struct Library {
    explicit Library(const std::string& path)
        : handle(dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD)) {
        if (!handle) throw std::runtime_error(path + " is not loaded");
    }

    template <class Function>
    void find(Function*& function, const char* symbol) const {
        function = reinterpret_cast<Function*>(dlsym(handle, symbol));
        if (!function) throw std::runtime_error(std::string("it has no ") + symbol);
    }

    void* const handle;
};

}  // namespace check
