// Weak references that tell the core of an object's end.
#include "bindings/buffer/buffer.h"

namespace interop {
namespace {

PyObject* tell_watcher(PyObject* address, PyObject* reference) {
    const nb::object kept = nb::borrow(reference);  // the watcher drops it
    static_cast<Watcher*>(PyLong_AsVoidPtr(address))->object_ended();
    Py_RETURN_NONE;
}

bool is_ours(const PyWeakReference& reference) {
    PyObject* callback = reference.wr_callback;
    return callback && PyCFunction_Check(callback) &&
           PyCFunction_GET_FUNCTION(callback) == tell_watcher;
}

}  // namespace

Foreign watch_object(nb::handle object, Watcher& watcher) {
    static PyMethodDef method{"interop_tell_watcher", tell_watcher, METH_O, nullptr};
    const nb::object callback = checked(PyCFunction_New(&method, from_pointer(&watcher).ptr()));
    return own(checked(PyWeakref_NewRef(object.ptr(), callback.ptr())));
}

bool is_watched(nb::handle object) {
    const Py_ssize_t offset = Py_TYPE(object.ptr())->tp_weaklistoffset;
    if (!offset) return false;
    auto* reference =
        *reinterpret_cast<PyWeakReference**>(reinterpret_cast<char*>(object.ptr()) + offset);
    while (reference && is_ours(*reference)) reference = reference->wr_next;
    return reference != nullptr;
}

}  // namespace interop
