// Attribute reads for inner loops.
#pragma once

#include "_bindings/runtime/python.h"

namespace interop {

// One attribute. A data descriptor, which no instance can shadow, is looked up once for a type.
class Getter {
public:
    explicit Getter(const char* name) : name_(PyUnicode_InternFromString(name)) {}

    nb::object operator()(nb::handle object) {
        PyTypeObject* type = Py_TYPE(object.ptr());
        // A type's version changes with the type, and is never given out again.
        if (type != type_ || type->tp_version_tag != version_) learn(type);
        if (!descriptor_) return attribute(object, name_);
        return checked(parked_at_shutdown([&] {
            return Py_TYPE(descriptor_)
                ->tp_descr_get(descriptor_, object.ptr(), reinterpret_cast<PyObject*>(type));
        }));
    }

private:
    void learn(PyTypeObject* type) {
        PyObject* found = _PyType_Lookup(type, name_);
        type_ = type;
        version_ = type->tp_version_tag;
        const bool native = found && (Py_IS_TYPE(found, &PyGetSetDescr_Type) ||
                                      Py_IS_TYPE(found, &PyMemberDescr_Type));
        descriptor_ =
            native && version_ && type->tp_getattro == PyObject_GenericGetAttr ? found : nullptr;
    }

    PyObject* const name_;
    PyTypeObject* type_ = nullptr;
    unsigned version_ = 0;
    PyObject* descriptor_ = nullptr;
};

#define GET(object, literal)           \
    ([](nb::handle from) {             \
        static Getter getter(literal); \
        return getter(from);           \
    }(object))

}  // namespace interop
