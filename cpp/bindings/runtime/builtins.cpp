// Functions that are shown as plain CPython built-ins. Programs pickle them and refer to them
// weakly, which nanobind's own do not allow.
#include <cstring>

#include "bindings/runtime/python.h"

namespace interop {
namespace {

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

void show_builtins(nb::handle module) {
    show_as_builtin<wrap_name>(module);
    show_as_builtin<empty_name>(module);
}

}  // namespace interop
