// What every part of the bindings shares.
#pragma once

#include <cxxabi.h>
#include <nanobind/nanobind.h>

#include <initializer_list>
#include <string>

#include "core/base/foreign.h"
#include "core/block/view.h"

namespace interop {

namespace nb = nanobind;
using namespace nb::literals;

// An object that the stubs call `typing.Any`.
struct Any : nb::object {
    static constexpr auto Name = nb::detail::const_name("typing.Any");
    static bool check_(nb::handle) { return true; }
    using nb::object::object;
    Any(nb::object object) : nb::object(std::move(object)) {}
};

inline const nb::sig exit_signature("def __exit__(self, *exception: object) -> None");

bool on_main_thread() noexcept;

// An interned string, made once.
#define NAME(literal)                                                \
    ([]() -> PyObject* {                                             \
        static PyObject* name = PyUnicode_InternFromString(literal); \
        return name;                                                 \
    }())

// Before 3.14, Python ends a daemon thread that asks for the GIL during shutdown by unwinding its
// stack, which aborts the process at the first noexcept frame. Such a thread sleeps here instead.
[[noreturn]] void sleep_forever();

template <class Call>
auto parked_at_shutdown(Call call) {
    try {
        return call();
    } catch (abi::__forced_unwind&) {
        sleep_forever();
    }
}

inline nb::object checked(PyObject* result) {
    if (!result) throw nb::python_error();
    return nb::steal(result);
}

// Calls the method `name` of the first argument. `keywords` names the last arguments.
inline nb::object call_method(PyObject* name, std::initializer_list<PyObject*> arguments,
                              PyObject* keywords = nullptr) {
    const size_t positional = arguments.size() - (keywords ? PyTuple_GET_SIZE(keywords) : 0);
    return checked(parked_at_shutdown(
        [&] { return PyObject_VectorcallMethod(name, arguments.begin(), positional, keywords); }));
}

template <class... Arguments>
nb::object call(nb::handle function, const Arguments&... arguments) {
    PyObject* array[] = {nullptr, nb::handle(arguments).ptr()...};
    return checked(parked_at_shutdown([&] {
        return PyObject_Vectorcall(function.ptr(), array + 1,
                                   sizeof...(arguments) | PY_VECTORCALL_ARGUMENTS_OFFSET, nullptr);
    }));
}

inline nb::object attribute(nb::handle object, PyObject* name) {
    return checked(parked_at_shutdown([&] { return PyObject_GetAttr(object.ptr(), name); }));
}

inline bool truth(nb::handle object) {
    const int result = PyObject_IsTrue(object.ptr());
    if (result < 0) throw nb::python_error();
    return result;
}

// The bindings import nothing from the package: it hands them a module of callbacks instead.
inline PyObject* hooks = nullptr;

template <class... Arguments>
nb::object hook(PyObject* name, const Arguments&... arguments) {
    return call(attribute(hooks, name), arguments...);
}

inline Foreign own(nb::handle object) {
    return {object.inc_ref().ptr(), [](void* held) {
                parked_at_shutdown([&] { Py_DECREF(static_cast<PyObject*>(held)); });
            }};
}

inline nb::handle held_by(const Foreign& foreign) { return static_cast<PyObject*>(foreign.get()); }
inline nb::handle held_by(const Owner& owner) { return static_cast<PyObject*>(owner.object()); }

template <class... Parts>
[[noreturn, gnu::cold]] void raise(PyObject* type, const Parts&... parts) {
    PyErr_SetString(type, text(parts...).c_str());
    throw nb::python_error();
}

inline const char* class_of(nb::handle object) { return Py_TYPE(object.ptr())->tp_name; }

// arguments.cpp. `what` names the argument in errors.
int64_t to_integer(nb::handle value, const char* what);
size_t to_size(nb::handle value, const char* what);
// Also takes a string such as "20 GB".
size_t to_bytes(nb::handle value, const char* what);
void* to_pointer(nb::handle value, const char* what);
// For a message. What UTF-8 cannot hold, as a lone surrogate, is escaped.
std::string str_of(nb::handle value);
inline std::string repr_of(nb::handle value) { return str_of(nb::repr(value)); }
// -1 for None.
int to_device(nb::handle value);
Dims to_dims(nb::handle value, const char* what);
nb::tuple to_tuple(const Dims& dims);
inline nb::object from_pointer(const void* pointer) {
    return checked(PyLong_FromVoidPtr(const_cast<void*>(pointer)));
}

// dtypes.cpp
const DType& to_dtype(nb::handle spec);
const DType& to_dtype(DLDataType type, bool padded);
const DType& byte_dtype();
nb::object numpy_dtype(const DType& dtype);

// stacks.cpp. It needs no GIL.
uint32_t find_call_site();

// errors.cpp. Inside a handler: sets Python's error, and returns null.
PyObject* raise_current_exception() noexcept;

void bind_errors(nb::module_& module);
void bind_interpreter(nb::module_& module);
void bind_stream(nb::module_& module);
void bind_resources(nb::module_& module);
void bind_buffer(nb::module_& module);
void bind_wrap(nb::module_& module);
void bind_lending(nb::module_& module);
void bind_converting(nb::module_& module);
void bind_turns(nb::module_& module);
void bind_keeping(nb::module_& module);
void bind_live_tensors(nb::module_& module);
void bind_c_api(nb::module_& module);
void bind_sharing(nb::module_& module);
void bind_control(nb::module_& module);
void show_builtins(nb::handle module);
void bind_defaults(nb::module_& module);
void bind_libraries(nb::module_& module);

inline PyObject *cleanup_warning = nullptr, *no_interface_error = nullptr;

}  // namespace interop
