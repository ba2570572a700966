// The shortcuts that belong to no library.
#include "_bindings/runtime/shortcut.h"

#include "_bindings/buffer/buffer.h"

namespace interop {
namespace {

PyObject* rethrow = nullptr;
thread_local std::exception_ptr thrown;

struct Dlpack {
    static constexpr const char* names[] = {"stream", "max_version", "dl_device", "copy"};
    static nb::object run(PyObject* self, const Arguments<4>& a) {
        const Buffer* buffer = as_buffer(self);
        return buffer ? export_dlpack(*buffer, a[0], a[1], a[2], a[3]) : nb::object();
    }
};

// Programs pickle these functions and refer to them weakly, which nanobind's do not allow.
template <const char* name>
void show_as_builtin(nb::handle module) {
    static PyObject* const function = nb::object(module.attr(name)).release().ptr();
    const auto forward = [](PyObject*, PyObject* const* given, Py_ssize_t count, PyObject* names) {
        return parked_at_shutdown(
            [&] { return PyObject_Vectorcall(function, given, count, names); });
    };
    static PyMethodDef method{name,
                              reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(+forward)),
                              METH_FASTCALL | METH_KEYWORDS,
                              strdup(nb::str(nb::handle(function).attr("__doc__")).c_str())};
    module.attr(name) =
        checked(PyCFunction_NewEx(&method, module.ptr(), module.attr("__name__").ptr()));
}
constexpr char wrap_name[] = "wrap", empty_name[] = "empty";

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
    show_as_builtin<wrap_name>(module);
    show_as_builtin<empty_name>(module);
    Shortcut<Dlpack>::cover(module.attr("Buffer"), "__dlpack__");
    install_library_shortcuts(module);
}

}  // namespace interop
