// The steps from which the adapters build Buffer.to_*().
#include <nanobind/stl/pair.h>

#include "_core/release/release.h"
#include "_bindings/buffer/buffer.h"

namespace interop {
namespace {

View open_for_gpu(const Buffer& buffer) {
    View view = buffer.open();
    if (view.kind() == Kind::host) {
        if (!device_count())
            fail<BufferError>(
                "this is host memory, and there is no usable GPU to copy it to (`interop info` "
                "says why). Use to_numpy(), to_torch() or to_jax()");
        fail<BufferError>(
            "a GPU cannot use host memory. Copy it into interop.empty(...) with copy_from(), "
            "or allocate it from PinnedMemoryResource");
    }
    view.require_aligned();
    poll();
    return view;
}

BufferObject lend(const Buffer& buffer, nb::handle stream, bool roaming) {
    View view = open_for_gpu(buffer);
    view.lend(*stream_for(view, stream));
    if (roaming) view.block->add_user(*view.block->context->anyone, Access::keep);
    return make_buffer(std::move(view));
}

BufferObject lend_to_host(const Buffer& buffer, nb::handle stream) {
    View view = buffer.open();
    if (view.kind() == Kind::device) {
        fail<BufferError>(
            "the host cannot read device memory. Copy it with copy_to(), or numpy.array(buffer)");
    }
    poll();
    if (!stream.is_none()) {
        const Ref<Stream> named = stream_for(view, stream);
        view.block->add_user(*named, view.lent_access());
        named->sync();
    }
    view.lend_to_host();
    return make_buffer(std::move(view));
}

DLDevice plain_device(const View& view, bool on_host) {
    return on_host ? DLDevice{kDLCPU, 0} : DLDevice{kDLCUDA, view.block->place.device};
}

// What the adapters have shown us, with the dtypes that they have let through.
struct {
    const DLPackExchangeAPI* api = nullptr;
    std::unordered_set<const DType*>& dtypes = *new std::unordered_set<const DType*>;
} torch;
struct {
    nb::handle current_stream, unowned_memory, memory_pointer, ndarray;
    std::unordered_set<const DType*>& dtypes = *new std::unordered_set<const DType*>;
} cupy;

}  // namespace

nb::object try_to_torch(const Buffer& buffer, nb::handle stream) {
    const View& seen = buffer.peek();
    if (seen.kind() != Kind::device || seen.layout.has_negative_stride() ||
        !torch.dtypes.count(seen.layout.dtype))
        return {};
    const View view = open_for_gpu(buffer);
    const DLDevice device = plain_device(view, false);
    void* current = nullptr;
    if (stream.is_none() && torch.api->current_work_stream(kDLCUDA, device.device_id, &current))
        throw nb::python_error();
    view.lend(
        *stream_in(*view.block, stream.is_none() ? from_pointer(current) : nb::borrow(stream)));
    return export_exchange(view, device, *torch.api);
}

nb::object try_to_cupy(const Buffer& buffer, nb::handle stream_argument) {
    if (!cupy.dtypes.count(buffer.peek().layout.dtype)) return {};
    const View view = open_for_gpu(buffer);
    const Layout& layout = view.layout;
    Context& context = *view.block->context;
    context.legacy->require_usable();
    view.lend(*(stream_argument.is_none() ? current_cupy_stream(cupy.current_stream, context)
                                          : to_stream(stream_argument, &context)));
    const nb::object memory = call(cupy.unowned_memory, from_pointer(view.data + layout.low),
                                   nb::int_(layout.high - layout.low), make_buffer(view),
                                   nb::int_(view.block->place.device));
    const nb::object pointer = call(cupy.memory_pointer, memory, nb::int_(-layout.low));
    // CuPy takes much longer when it is given strides.
    if (layout.is_c_contiguous())
        return call(cupy.ndarray, to_tuple(layout.shape), numpy_dtype(*layout.dtype), pointer);
    return call(cupy.ndarray, to_tuple(layout.shape), numpy_dtype(*layout.dtype), pointer,
                to_tuple(layout.strides));
}

void bind_lending(nb::module_& module) {
    module.def("lend", lend, "buffer"_a, "stream"_a.none(), "roaming"_a = false,
               "A share for a consumer on `stream`. A roaming one may use other streams too.");
    module.def("lend_to_host", lend_to_host, "buffer"_a, "stream"_a.none(),
               "A share for a consumer on the host.");
    module.def(
        "extent",
        [](const Buffer& buffer) {
            return std::pair(buffer.peek().layout.low, buffer.view.layout.high);
        },
        "The bytes that the Buffer touches, relative to its first element.");
    module.def("legacy_capsule", [](const Buffer& lent, bool on_host) {
        const View view = lent.open();
        return make_capsule(view, plain_device(view, on_host), false);
    });
    module.def("export_tensor", [](const Buffer& lent, nb::handle api, bool on_host) -> Any {
        const View view = lent.open();
        if (view.layout.has_negative_stride()) refuse_negative_strides_for_torch(view);
        nb::object tensor = export_exchange(view, plain_device(view, on_host), exchange_api(api));
        if (!on_host) {
            torch.api = &exchange_api(api);
            torch.dtypes.insert(view.layout.dtype);
        }
        return tensor;
    });
    module.def(
        "export_cupy",
        [](const Buffer& buffer, nb::handle stream, nb::handle current_stream,
           nb::handle unowned_memory, nb::handle memory_pointer, nb::handle ndarray) -> Any {
            if (!cupy.ndarray) {
                cupy.current_stream = current_stream.inc_ref();
                cupy.unowned_memory = unowned_memory.inc_ref();
                cupy.memory_pointer = memory_pointer.inc_ref();
                cupy.ndarray = ndarray.inc_ref();
            }
            cupy.dtypes.insert(buffer.peek().layout.dtype);
            return try_to_cupy(buffer, stream);
        },
        "buffer"_a, "stream"_a.none(), "current_stream"_a, "unowned_memory"_a, "memory_pointer"_a,
        "ndarray"_a);
}

}  // namespace interop
