// CuPy's arrays, both ways.
#include "_bindings/libraries/libraries.h"

namespace interop {
namespace {

// What the adapter has shown us, with the dtypes that it has let through.
struct {
    nb::handle current_stream, unowned_memory, memory_pointer, ndarray;
    std::unordered_set<const DType*>& dtypes = *new std::unordered_set<const DType*>;
} cupy;

struct CupyLender final : Lender {
} const lender;

// Its attributes are quicker to read than its capsule, and can name every dtype.
bool import_array(nb::handle array, nb::handle stream, View& view) {
    const DType& dtype = to_dtype(attribute(array, NAME("dtype")));
    Dims shape = to_dims(attribute(array, NAME("shape")), "shape");
    const nb::object data = attribute(array, NAME("data"));
    Described seen{to_pointer(attribute(data, NAME("ptr")), "the data pointer"),
                   truth(attribute(array, NAME("_c_contiguous")))
                       ? Layout::contiguous(dtype, std::move(shape))
                       : Layout::strided(dtype, std::move(shape),
                                         to_dims(attribute(array, NAME("strides")), "strides")),
                   {}};
    seen.place = seen.layout.count
                     ? locate_on_gpu(seen.first, -1)
                     : locate_on_gpu(nullptr, to_device(attribute(data, NAME("device_id"))));
    seen.producer = current_cupy_stream(seen.context());
    view = adopt(std::move(seen), stream, Owner::array(lender, own(array)));
    return true;
}

}  // namespace

Ref<Stream> current_cupy_stream(Context& context) {
    const nb::object current = call(cupy.current_stream, nb::int_(context.device));
    const auto handle =
        static_cast<CUstream>(to_pointer(attribute(current, NAME("ptr")), "stream"));
    return stream_from_handle(handle, &context, current);
}

nb::object try_to_cupy(const Buffer& buffer, nb::handle stream) {
    if (!cupy.dtypes.count(buffer.peek().layout.dtype)) return {};
    const View view = open_for_gpu(buffer);
    const Layout& layout = view.layout;
    Context& context = *view.block->context;
    context.legacy->require_usable();
    view.lend(*(stream.is_none() ? current_cupy_stream(context) : to_stream(stream, &context)));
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

void bind_cupy_arrays(nb::module_& module) {
    module.def(
        "meet_cupy",
        [](nb::handle package) -> Any {
            const auto keep = [](nb::object found) { return found.release(); };
            const nb::object cuda = package.attr("cuda");
            cupy.ndarray = keep(package.attr("ndarray"));
            cupy.current_stream = keep(cuda.attr("get_current_stream"));
            cupy.unowned_memory = keep(cuda.attr("UnownedMemory"));
            cupy.memory_pointer = keep(cuda.attr("MemoryPointer"));
            return importer_capsule(import_array);
        },
        "Returns the importer of its arrays.");
    module.def(
        "export_cupy",
        [](const Buffer& buffer, nb::handle stream) -> Any {
            cupy.dtypes.insert(buffer.peek().layout.dtype);
            return try_to_cupy(buffer, stream);
        },
        "buffer"_a, "stream"_a.none());
}

}  // namespace interop
