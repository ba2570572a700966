// The core's exceptions. Bad arguments are std::invalid_argument.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace interop {

struct CudaError : std::runtime_error {
    CudaError(int code, const std::string& what) : std::runtime_error(what), code(code) {}
    int code;
};

struct OutOfMemory : std::runtime_error {
    explicit OutOfMemory(const std::string& what, bool has_summary = false)
        : std::runtime_error(what), has_summary(has_summary) {}
    // The message says who holds the memory.
    bool has_summary;
};

// The request is well formed, but this memory or protocol cannot serve it.
struct BufferError : std::runtime_error {
    using std::runtime_error::runtime_error;
};

template <class... Parts>
[[gnu::cold]] std::string text(const Parts&... parts) {
    std::ostringstream out;
    out.imbue(std::locale::classic());
    (out << ... << parts);
    return out.str();
}

template <class Error = std::invalid_argument, class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
    throw Error(text(parts...));
}

}  // namespace interop
