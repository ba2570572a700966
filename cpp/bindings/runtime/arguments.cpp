// Python values as the core's, with errors that name the argument.
#include <climits>

#include "bindings/runtime/python.h"

namespace interop {

int64_t to_integer(nb::handle value, const char* what) {
    if (!PyLong_CheckExact(value.ptr()) &&
        (!PyIndex_Check(value.ptr()) || PyBool_Check(value.ptr()))) {
        raise(PyExc_TypeError, what, ": expected an integer, not ", class_of(value));
    }
    int overflow;
    const long long result = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
    if (overflow) fail(what, ": ", str_of(value), " overflows 64 bits");
    if (result == -1 && PyErr_Occurred()) throw nb::python_error();
    return result;
}

size_t to_size(nb::handle value, const char* what) {
    const int64_t result = to_integer(value, what);
    if (result < 0) fail(what, " must not be negative, but is ", result);
    return result;
}

size_t to_bytes(nb::handle value, const char* what) {
    if (!PyUnicode_Check(value.ptr())) return to_size(value, what);
    return to_size(hook(NAME("parse_size"), value, nb::str(what)), what);
}

void* to_pointer(nb::handle value, const char* what) {
    return reinterpret_cast<void*>(to_size(value, what));
}

std::string str_of(nb::handle value) {
    const nb::object bytes =
        checked(PyUnicode_AsEncodedString(nb::str(value).ptr(), "utf-8", "backslashreplace"));
    return {PyBytes_AS_STRING(bytes.ptr()), size_t(PyBytes_GET_SIZE(bytes.ptr()))};
}

int to_device(nb::handle value) {
    if (value.is_none()) return -1;
    const size_t device = to_size(value, "device_id");
    if (device > INT_MAX) fail("there is no GPU ", device);
    return static_cast<int>(device);
}

Dims to_dims(nb::handle value, const char* what) {
    Dims dims;
    if (!PyTuple_CheckExact(value.ptr()) &&
        (PyLong_CheckExact(value.ptr()) || !PySequence_Check(value.ptr()))) {
        dims.push_back(to_integer(value, what));
        return dims;
    }
    nb::object items = checked(PySequence_Tuple(value.ptr()));
    const size_t count = PyTuple_GET_SIZE(items.ptr());
    if (count > max_dimensions) {
        fail(what, " has too many dimensions: ", count, ", where the limit is ", max_dimensions);
    }
    for (size_t i = 0; i < count; ++i)
        dims.push_back(to_integer(PyTuple_GET_ITEM(items.ptr(), i), what));
    return dims;
}

nb::tuple to_tuple(const Dims& dims) {
    nb::object tuple = checked(PyTuple_New(dims.size()));
    for (size_t i = 0; i < dims.size(); ++i) {
        PyTuple_SET_ITEM(tuple.ptr(), i, checked(PyLong_FromLongLong(dims[i])).release().ptr());
    }
    return nb::steal<nb::tuple>(tuple.release());
}

}  // namespace interop
