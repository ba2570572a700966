// What Buffer and Stream have for each array library. Most of the work is in interop/adapters.
#include "bindings/libraries/libraries.h"
#include "bindings/libraries/docstrings.h"

namespace interop {
namespace {

// A program that names the consumer's stream has asked for overlap.
void note_stream(const Buffer& buffer, nb::handle stream) {
    Allocation& block = *buffer.peek().block;
    if (!stream.is_none()) block.rejoins = false;
}

// `native` makes the export where it can do without the adapter.
template <const char* library, nb::object (*native)(const Buffer&, nb::handle) = nullptr>
Any export_to(nb::pointer_and_handle<Buffer> self, nb::handle stream, nb::handle copy) {
    static PyObject* const name = PyUnicode_InternFromString(library);
    static PyObject* exporter = nullptr;
    note_stream(*self.p, stream);
    if (copy.is_none() || truth(copy))
        return hook(NAME("export_named"), name, self.h, stream, copy);
    if constexpr (native != nullptr) {
        if (nb::object array = native(*self.p, stream)) return array;
    }
    if (!exporter)
        exporter = attribute(hook(NAME("adapter_module"), name), NAME("export")).release().ptr();
    return call(exporter, self.h, stream);
}
constexpr char cupy[] = "cupy", torch[] = "torch", numba[] = "numba", jax[] = "jax",
               numpy[] = "numpy";

template <const char* library, const char* function>
Any ask(nb::pointer_and_handle<Buffer> self) {
    return call(hook(NAME("adapter_module"), nb::str(library)).attr(function), self.h);
}
constexpr char as_array[] = "as_array", array_interface[] = "array_interface",
               tobytes[] = "tobytes", data_ptr[] = "data_ptr";

Any pointer_for_triton(nb::pointer_and_handle<Buffer> self) {
    if (nb::object pointer = try_data_ptr(*self.p)) return pointer;
    return ask<torch, data_ptr>(self);
}

// NumPy asks before every download, and a C++ exception would take half as long as a small one.
Any interface_for_numpy(nb::pointer_and_handle<Buffer> self) {
    if (!self.p->is_closed() && self.p->view.kind() != Kind::device)
        return ask<numpy, array_interface>(self);
    PyErr_SetString(PyExc_AttributeError,
                    "only an open Buffer that the host can read has __array_interface__");
    return nb::object();
}

// The library gets a Stream of its own, which closing this one leaves open.
template <const char* library>
Any convert(const PyStream& self) {
    nb::object share = stream_object(self.open().get());
    return call_method(NAME("convert_stream"),
                       {hook(NAME("adapter_module"), nb::str(library)).ptr(), share.ptr()});
}

void bind_buffer_methods(nb::class_<Buffer> type) {
    const auto stream = "stream"_a = nb::none();
    const auto copy = "copy"_a.none() = false;
    type.def("to_cupy", export_to<cupy, try_to_cupy>, nb::kw_only(), stream, copy, doc::to_cupy)
        .def("to_torch", export_to<torch, try_to_torch>, nb::kw_only(), stream, copy, doc::to_torch)
        .def("to_numba", export_to<numba>, nb::kw_only(), stream, copy, doc::to_numba)
        .def("to_jax", export_to<jax>, nb::kw_only(), stream, copy, doc::to_jax)
        .def("to_numpy", export_to<numpy>, nb::kw_only(), stream, copy, doc::to_numpy)
        .def(
            "to_like",
            [](nb::pointer_and_handle<Buffer> self, nb::handle array, nb::handle stream,
               nb::handle copy) -> Any {
                note_stream(*self.p, stream);
                return hook(NAME("export_like"), self.h, array, stream, copy);
            },
            "array"_a.none(), nb::kw_only(), stream, copy, doc::to_like)
        .def(
            "export",
            [](nb::pointer_and_handle<Buffer> self, nb::str library, nb::handle stream,
               nb::handle copy) -> Any {
                note_stream(*self.p, stream);
                return hook(NAME("export_named"), library, self.h, stream, copy);
            },
            "library"_a, nb::kw_only(), stream, copy, doc::export_named)
        .def("data_ptr", pointer_for_triton,
             "The address, ready on torch's current stream. Triton takes an argument by this.")
        .def("__jax_array__", ask<jax, as_array>)
        .def("tobytes", ask<numpy, tobytes>, "A copy of the elements, in C order.")
        .def_prop_ro("__array_interface__", interface_for_numpy)
        .def(
            "__array__",
            [](nb::pointer_and_handle<Buffer> self, nb::handle dtype, nb::handle copy) -> Any {
                return call(
                    attribute(hook(NAME("adapter_module"), NAME("numpy")), NAME("as_array")),
                    self.h, dtype, copy);
            },
            "dtype"_a = nb::none(), "copy"_a = nb::none())
        // CuPy turns to this where the CUDA Array Interface cannot serve, as for bfloat16.
        .def_prop_ro("__cupy_get_ndarray__",
                     [](nb::pointer_and_handle<Buffer> self) -> Any {
                         if (self.p->is_closed() || self.p->view.kind() == Kind::host)
                             raise(PyExc_AttributeError, "__cupy_get_ndarray__");
                         return attribute(self.h, NAME("to_cupy"));
                     })
        .def_prop_ro("_numba_type_", [](nb::pointer_and_handle<Buffer> self) -> Any {
            return hook(NAME("numba_type"), self.h);
        });
}

void bind_stream_methods(nb::class_<PyStream> type) {
    type.def("to_cupy", convert<cupy>, "The same stream as a `cupy.cuda.Stream`.")
        .def("to_torch", convert<torch>, "The same stream as a `torch.cuda.Stream`.")
        .def("to_numba", convert<numba>, "The same stream as a Numba stream.");
}

}  // namespace

void bind_libraries(nb::module_& module) {
    cupy_account = open_account(cupy);
    open_account(numba);
    torch_account = open_account(torch);
    bind_buffer_methods(nb::borrow<nb::class_<Buffer>>(module.attr("Buffer")));
    bind_stream_methods(nb::borrow<nb::class_<PyStream>>(module.attr("Stream")));
    rmm_account = open_account("rmm");
    module.def(
        "native_caller_is", [](const char* path) { return native_caller_is(path, 1); },
        "Whether a shared library with this in its path called the running Python code.");
    bind_rmm_allocator(module);
    bind_cupy_arrays(module);
    bind_cupy_allocator(module);
    bind_numpy_arrays(module);
    bind_torch_arrays(module);
    bind_torch_allocator(module);
    bind_torch_streams(module);
}

}  // namespace interop
