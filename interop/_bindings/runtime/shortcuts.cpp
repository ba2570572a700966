// The shortcuts that belong to no library.
#include "_bindings/runtime/shortcut.h"

#include "_bindings/resources/defaults.h"

namespace interop {
namespace {

PyObject* rethrow = nullptr;
thread_local std::exception_ptr thrown;

struct Empty {
    static constexpr const char* names[] = {"shape", "dtype", "stream", "mr", "device_id"};
    static constexpr size_t required = 2, positional = 2;
    static nb::object run(PyObject*, const Arguments<5>& a) {
        return empty(a[0], a[1], a[2], a[3], a[4]);
    }
};

struct Wrap {
    static constexpr const char* names[] = {"obj", "stream"};
    static constexpr size_t required = 1, positional = 1;
    static nb::object run(PyObject*, const Arguments<2>& a) {
        return build_buffer([&] { return wrap(a[0], a[1]); });
    }
};

struct Dlpack {
    static constexpr const char* names[] = {"stream", "max_version", "dl_device", "copy"};
    static constexpr size_t required = 0, positional = 0;
    static nb::object run(PyObject* self, const Arguments<4>& a) {
        const Buffer* buffer = as_buffer(self);
        return buffer ? export_dlpack(*buffer, a[0], a[1], a[2], a[3]) : nb::object();
    }
};

}  // namespace

// It is raised from inside nanobind, which translates it.
PyObject* raise_current_exception() noexcept {
    thrown = std::current_exception();
    return PyObject_CallNoArgs(rethrow);
}

void install_shortcuts(nb::handle module) {
    if (rethrow) return;
    rethrow = nb::cpp_function([] { std::rethrow_exception(std::exchange(thrown, nullptr)); })
                  .release()
                  .ptr();
    Shortcut<Empty>::cover(module, "empty");
    Shortcut<Wrap>::cover(module, "wrap");
    Shortcut<Dlpack>::cover(module.attr("Buffer"), "__dlpack__");
    install_library_shortcuts(module);
}

}  // namespace interop
