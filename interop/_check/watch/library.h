// A shared library that the program has loaded.
#pragma once

#include <dlfcn.h>

#include <functional>
#include <stdexcept>
#include <string>

namespace check {

class Library {
public:
    // An empty path is the program itself.
    explicit Library(const std::string& path);
    ~Library() { dlclose(handle_); }
    Library(const Library&) = delete;

    template <class Function>
    void find(Function*& function, const char* symbol) const {
        function = reinterpret_cast<Function*>(dlsym(handle_, symbol));
        if (!function) throw std::runtime_error(std::string("it has no ") + symbol);
    }

    // Has it call replacement(symbol), where that is not null, in place of each function that it
    // imports. Returns how many there were.
    size_t redirect(const std::function<void*(const char* symbol)>& replacement) const;

private:
    void* const handle_;
};

}  // namespace check
