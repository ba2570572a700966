// Buffer objects and the cycle collector.
//
// A Buffer with the only share shows the collector its owner or resource, so that an owner that
// holds its own Buffer is not immortal. But the collector runs the finalizers and weak-reference
// callbacks of everything unreachable before it drops a single reference, and those can free GPU
// memory under consumers that are still running. It spares only what can be reached from an
// object with a tp_del slot. So Buffers have one: a Buffer that only a cycle through its owner
// keeps alive then lands intact in gc.garbage, where we pick it up and release it in due order.
//
// So does every Buffer that is merely part of other garbage, which a finalizer may have brought
// back to life since. Only those that are still unreachable are closed.
#include <unordered_map>

#include "bindings/buffer/buffer.h"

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

// The objects that some Buffers lead to, and which of them the program can still reach.
class Reachability {
public:
    // The caller has one reference to each, which does not count.
    explicit Reachability(const std::vector<nb::object>& buffers) {
        std::vector<PyObject*> todo;
        for (const nb::object& buffer : buffers) {
            unexplained_[buffer.ptr()] = Py_REFCNT(buffer.ptr()) - 1;
            todo.push_back(buffer.ptr());
        }
        spread(todo, [&](PyObject* next) {
            const auto [entry, is_new] = unexplained_.try_emplace(next, Py_REFCNT(next));
            --entry->second;
            return is_new;
        });
        for (const auto& [object, references] : unexplained_) {
            if (references > 0) todo.push_back(object);
        }
        spread(todo, [&](PyObject* next) { return std::exchange(unexplained_[next], 1) <= 0; });
    }

    bool is_garbage(nb::handle buffer) const { return unexplained_.at(buffer.ptr()) <= 0; }

private:
    // Follows references for as long as `meet` says so. Modules and their globals lead to the whole
    // heap, so they are left out, and whatever they refer to counts as reachable.
    template <class Meet>
    static void spread(std::vector<PyObject*>& todo, Meet meet) {
        std::vector<PyObject*> referents;
        const visitproc gather = [](PyObject* next, void* all) {
            static_cast<std::vector<PyObject*>*>(all)->push_back(next);
            return 0;
        };
        while (!todo.empty()) {
            PyObject* object = todo.back();
            todo.pop_back();
            referents.clear();
            Py_TYPE(object)->tp_traverse(object, gather, &referents);
            const auto* function =
                PyFunction_Check(object) ? reinterpret_cast<PyFunctionObject*>(object) : nullptr;
            for (PyObject* next : referents) {
                if (!PyObject_IS_GC(next) || !PyObject_GC_IsTracked(next) || PyModule_Check(next))
                    continue;
                if (function && (next == function->func_globals || next == function->func_builtins))
                    continue;
                if (meet(next)) todo.push_back(next);
            }
        }
    }

    // For each object, the references to it from outside.
    std::unordered_map<PyObject*, Py_ssize_t> unexplained_;
};

PyObject* sweep(PyObject* garbage, PyObject* const*, Py_ssize_t) {
    std::vector<nb::object> found;
    for (Py_ssize_t i = PyList_GET_SIZE(garbage); i--;) {
        if (!as_buffer(PyList_GET_ITEM(garbage, i))) continue;
        found.push_back(nb::borrow(PyList_GET_ITEM(garbage, i)));
        if (PyList_SetSlice(garbage, i, i + 1, nullptr)) return nullptr;
    }
    const auto is_kept = [](const nb::object& buffer) { return Py_REFCNT(buffer.ptr()) > 1; };
    if (std::none_of(found.begin(), found.end(), is_kept)) Py_RETURN_NONE;
    const Reachability reachability(found);
    for (const nb::object& object : found) {
        if (!reachability.is_garbage(object) || !visible_owner(object.ptr())) continue;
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
