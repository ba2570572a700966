// Plain CPython entry points in front of the methods that sit in inner loops.
//
// nanobind's dispatcher takes longer than some of these calls do. A shortcut takes the usual ways
// of passing arguments, and hands any other to the nanobind function that it covers, which also
// remains the source of the stubs, the docstring and the errors for a bad call.
#pragma once

#include <array>
#include <cstring>

#include "_bindings/runtime/python.h"

namespace interop {

template <size_t count>
using Arguments = std::array<PyObject*, count>;

// `Call` has the `names` of the method's keywords, and run(), which may return a null object to
// decline. Every default is None.
template <class Call>
struct Shortcut {
    static constexpr size_t count = std::size(Call::names);
    static inline PyObject* general;
    static inline Arguments<count> keywords;

    static bool parse(PyObject* const* given, size_t positional, PyObject* names,
                      Arguments<count>& out) {
        if (positional) return false;
        out.fill(Py_None);
        for (Py_ssize_t k = names ? PyTuple_GET_SIZE(names) : 0; k--;) {
            size_t i = 0;
            while (i < count && keywords[i] != PyTuple_GET_ITEM(names, k)) ++i;
            if (i == count) return false;
            out[i] = given[k];
        }
        return true;
    }

    static PyObject* enter(PyObject* self, PyObject* const* given, Py_ssize_t positional,
                           PyObject* names) {
        try {
            if (Arguments<count> arguments; parse(given, positional, names, arguments)) {
                if (nb::object result = Call::run(self, arguments)) return result.release().ptr();
            }
        } catch (abi::__forced_unwind&) {
            sleep_forever();
        } catch (...) {
            return raise_current_exception();
        }
        const nb::object bound = nb::steal(PyMethod_New(general, self));
        if (!bound) return nullptr;
        return parked_at_shutdown(
            [&] { return PyObject_Vectorcall(bound.ptr(), given, positional, names); });
    }

    static void cover(nb::handle scope, const char* name) {
        general = nb::object(scope.attr(name)).release().ptr();
        for (size_t i = 0; i < count; ++i) keywords[i] = PyUnicode_InternFromString(Call::names[i]);
        static PyMethodDef method{name,
                                  reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(enter)),
                                  METH_FASTCALL | METH_KEYWORDS,
                                  strdup(nb::str(nb::handle(general).attr("__doc__")).c_str())};
        scope.attr(name) =
            checked(PyDescr_NewMethod(reinterpret_cast<PyTypeObject*>(scope.ptr()), &method));
    }
};

}  // namespace interop
