// Buffer objects and the cycle collector.
//
// A Buffer with the only share shows the collector its owner or resource, so that an owner that
// holds its own Buffer is not immortal. But the collector runs the finalizers and weak-reference
// callbacks of everything unreachable before it drops a single reference, and those can free GPU
// memory under consumers that are still running. It spares only what can be reached from an
// object with a tp_del slot. So Buffers have one: a Buffer that only a cycle through its owner
// keeps alive then lands intact in gc.garbage, where we pick it up and release it in due order.
#include "_bindings/buffer/buffer.h"

namespace interop {
namespace {

PyObject* visible_owner(PyObject* self) {
    Buffer* buffer = as_buffer(self);
    Allocation* block = buffer && !exiting ? buffer->view.block.get() : nullptr;
    return block && block->unique() ? held_by(block->owner).ptr() : nullptr;
}

int traverse(PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(visible_owner(self));
    return 0;
}

int refuse_construction(PyObject*, PyObject*, PyObject*) {
    PyErr_SetString(PyExc_TypeError,
                    "a Buffer comes from interop.wrap(array), interop.empty(shape, dtype) or a "
                    "memory resource's allocate()");
    return -1;
}

PyObject* sweep(PyObject* garbage, PyObject* const*, Py_ssize_t) {
    std::vector<nb::object> found;
    for (Py_ssize_t i = PyList_GET_SIZE(garbage); i--;) {
        if (!as_buffer(PyList_GET_ITEM(garbage, i))) continue;
        found.push_back(nb::borrow(PyList_GET_ITEM(garbage, i)));
        if (PyList_SetSlice(garbage, i, i + 1, nullptr)) return nullptr;
    }
    for (const nb::object& object : found) {
        if (!visible_owner(object.ptr())) continue;
        Buffer& buffer = *as_buffer(object);
        buffer.closed = true;
        buffer.view.block = {};
    }
    Py_RETURN_NONE;
}

}  // namespace

PyType_Slot buffer_slots[] = {
    {Py_tp_init, reinterpret_cast<void*>(refuse_construction)},
    {Py_tp_traverse, reinterpret_cast<void*>(traverse)},
    {Py_tp_del, reinterpret_cast<void*>(+[](PyObject*) {})},
    {0, nullptr},
};

void collect_owner_cycles() {
    static PyMethodDef callback{"interop_sweep",
                                reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(sweep)),
                                METH_FASTCALL, nullptr};
    nb::module_ gc = nb::module_::import_("gc");
    nb::object garbage = gc.attr("garbage");
    gc.attr("callbacks").attr("append")(checked(PyCFunction_New(&callback, garbage.ptr())));
}

}  // namespace interop
