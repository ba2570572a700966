// A shared library that the program has loaded, and ways to step into its calls.
#pragma once

#include <dlfcn.h>

#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

namespace check {

class SharedObject {
public:
    // An empty path is the program itself.
    explicit SharedObject(const std::string& path);
    ~SharedObject() { dlclose(handle_); }
    SharedObject(const SharedObject&) = delete;

    template <class Function>
    void find(Function*& function, const char* symbol) const {
        function = reinterpret_cast<Function*>(dlsym(handle_, symbol));
        if (!function) throw std::runtime_error(std::string("it has no ") + symbol);
    }

    // Has it call replacement(symbol), where that is not null, in place of each function that it
    // imports. Returns how many there were.
    size_t redirect(const std::function<void*(const char* symbol)>& replacement) const;

    // Likewise for one function, which is left in `original`. Throws if it does not import that.
    template <class Function>
    void redirect(const char* symbol, Function*& original, Function* ours) const {
        find(original, symbol);
        const auto replacement = [&](std::string_view name) {
            return name == symbol ? reinterpret_cast<void*>(ours) : nullptr;
        };
        if (!redirect(replacement))
            throw std::runtime_error(std::string("it does not call ") + symbol);
    }

private:
    void* const handle_;
};

// Changes a word of a library's, and leaves its page as protected as it was.
void overwrite(void* word, uintptr_t value);

struct Replacement {
    const char* symbol;
    void *original, *ours;
};

// Has every other library call ours: those that are loaded, those that come later, and whoever
// looks the symbol up, as ctypes does. It takes the loader's locks, whose holder may want the GIL,
// so call it without that. Returns why it failed, for each library where it did.
std::vector<std::string> replace_everywhere(const std::vector<Replacement>& replacements);

}  // namespace check
