// Weak references that wake a dormant block.
#include "_bindings/buffer/buffer.h"
#include "_core/release/queue.h"

namespace interop {
namespace {

template <bool takes_memory>
PyObject* wake(PyObject* address, PyObject* reference) {
    const nb::object kept = nb::borrow(reference);  // waking drops it
    releases.wake(*static_cast<Allocation*>(PyLong_AsVoidPtr(address)), takes_memory);
    Py_RETURN_NONE;
}

PyMethodDef callbacks[] = {{"interop_wake", wake<false>, METH_O, nullptr},
                           {"interop_wake", wake<true>, METH_O, nullptr}};

bool is_ours(const PyWeakReference& reference) {
    PyObject* callback = reference.wr_callback;
    if (!callback || !PyCFunction_Check(callback)) return false;
    const PyCFunction function = PyCFunction_GET_FUNCTION(callback);
    return function == wake<false> || function == wake<true>;
}

}  // namespace

Foreign watch_object(nb::handle object, Allocation& block, bool takes_memory) {
    const nb::object callback =
        checked(PyCFunction_New(&callbacks[takes_memory], from_pointer(&block).ptr()));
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
