// Interns element types. What they are is decided in interop/_arrays/dtypes.py.
#include <unordered_map>

#include "bindings/runtime/python.h"

namespace interop {
namespace {

struct Interned : DType {
    PyObject* numpy;
    // A record's fields can be renamed, so ours is private, and each caller gets a copy.
    bool is_record = false;
};

// Bytes need no NumPy until someone asks for their dtype.
Interned& bytes = *new Interned{{"uint8", 1, 1, {kDLUInt, 8, 1}, false}, nullptr};

const DType* look_up(PyObject* table, nb::handle key) {
    PyObject* found = PyDict_GetItemWithError(table, key.ptr());
    if (!found) PyErr_Clear();  // an unhashable spec, such as a list of fields
    return found ? static_cast<const DType*>(PyLong_AsVoidPtr(found)) : nullptr;
}

void remember(PyObject* table, nb::handle key, const DType* dtype) {
    if (PyDict_SetItem(table, key.ptr(), from_pointer(dtype).ptr())) PyErr_Clear();
}

}  // namespace

const DType& byte_dtype() { return bytes; }

const DType& to_dtype(nb::handle spec) {
    static PyObject* const known = PyDict_New();
    static const Interned* latest = &bytes;
    if (spec.is(latest->numpy)) return *latest;
    if (const DType* dtype = look_up(known, spec))
        return *(latest = static_cast<const Interned*>(dtype));
    nb::object facts = hook(NAME("describe_dtype"), spec);
    nb::object numpy = facts.attr("dtype");
    const DType* dtype = look_up(known, numpy);
    if (!dtype) {
        const auto number = [&](const char* name) { return nb::cast<int64_t>(facts.attr(name)); };
        const std::string name = str_of(numpy);
        const DLDataType dlpack{uint8_t(number("code")), uint8_t(number("bits")),
                                uint16_t(number("lanes"))};
        const DType made{name, number("itemsize"), number("alignment"), dlpack,
                         truth(facts.attr("padded"))};
        // Another thread may have interned it while Python ran.
        dtype = name == bytes.name ? &bytes : look_up(known, numpy);
        if (!dtype)
            dtype = new Interned{made, numpy.inc_ref().ptr(), !numpy.attr("names").is_none()};
        remember(known, numpy, dtype);
    }
    if (truth(facts.attr("is_plain_name"))) remember(known, spec, dtype);
    return *dtype;
}

const DType& to_dtype(DLDataType type, bool padded) {
    static auto& known = *new std::unordered_map<uint64_t, const DType*>;
    padded = padded && type.bits < 8;
    const uint64_t key =
        uint64_t(padded) << 32 | uint64_t(type.lanes) << 16 | type.bits << 8 | type.code;
    if (auto found = known.find(key); found != known.end()) return *found->second;
    const DType& dtype =
        to_dtype(hook(NAME("dtype_from_dlpack"), nb::int_(type.code), nb::int_(type.bits),
                      nb::int_(type.lanes), nb::bool_(padded)));
    return *(known[key] = &dtype);
}

nb::object numpy_dtype(const DType& dtype) {
    if (&dtype == &bytes && !bytes.numpy) {
        bytes.numpy = hook(NAME("describe_dtype"), nb::str("uint8")).attr("dtype").inc_ref().ptr();
    }
    const auto& interned = static_cast<const Interned&>(dtype);
    return interned.is_record ? hook(NAME("copy_dtype"), nb::handle(interned.numpy))
                              : nb::borrow(interned.numpy);
}

}  // namespace interop
