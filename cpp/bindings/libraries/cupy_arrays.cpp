// CuPy's arrays, both ways.
#include "bindings/libraries/libraries.h"
#include "core/release/releases.h"

namespace interop {
namespace {

// What the adapter has shown us, with the dtypes that it has let through.
struct {
    nb::handle current_stream, unowned_memory, memory_pointer, ndarray;
    // From adapters/cupy/private.py: two classes and three attributes' names. Each may be None.
    nb::handle pooled_memory, allocated_memory, is_contiguous, owner, arena_of;
    // Where a PooledMemory has its chunk, or 0.
    size_t chunk_offset = 0;
    std::unordered_set<const DType*>& dtypes = *new std::unordered_set<const DType*>;
} cupy;

bool is_exactly(nb::handle object, nb::handle type) { return object.type().is(type); }

// CuPy's own pool gives a block back to the stream that it was allocated on, and takes no word of
// others. But an array may be on a block of ours, through install() or to_cupy().
class CupyPool final : public ArrayPool {
public:
    Ref<Allocation> block_under(const Owner& owner) const override {
        if (!is_plain(owner)) return {};
        if (is_exactly(memory_of(owner), cupy.allocated_memory))
            return cupy_blocks.block_at(start_of(owner));
        const Buffer* share = as_buffer(keeper_of(owner));
        return share && share->view.block && share->view.block->context ? share->view.block
                                                                        : nullptr;
    }

    bool reuses_only_on(const Owner& owner, const Stream& stream) const override {
        if (!cupy.chunk_offset || !stream.tied() ||
            !is_exactly(memory_of(owner), cupy.pooled_memory) || !is_plain(owner))
            return false;
        const nb::object home = call(attribute(memory_of(owner), NAME("pool")));
        if (home.is_none()) return false;
        const nb::object name =
            from_pointer(stream.handle == CU_STREAM_LEGACY ? nullptr : stream.handle);
        const nb::handle chunk =
            *reinterpret_cast<PyObject**>(static_cast<char*>(owner.memory()) + cupy.chunk_offset);
        return attribute(chunk, NAME("arena"))
            .is(call_method(cupy.arena_of.ptr(), {home.ptr(), name.ptr()}));
    }

    // Each count allows for the references that we and the array itself have.
    bool is_in_use(const Owner& owner) const override {
        if (Py_REFCNT(held_by(owner).ptr()) > 1 || Py_REFCNT(memory_of(owner).ptr()) > 2)
            return true;
        const nb::object base = attribute(held_by(owner), NAME("base"));
        const nb::object pointer = attribute(held_by(owner), NAME("data"));
        if (!base.is_none() && Py_REFCNT(base.ptr()) > 2) return true;
        // Memory that CuPy does not own is some other array's.
        return Py_REFCNT(pointer.ptr()) > (base.is_none() ? 2 : 3) ||
               is_exactly(memory_of(owner), cupy.unowned_memory);
    }

    size_t extent(const Owner& owner) const override {
        // With no owner, memory that CuPy only points to may depend on the array that this views.
        const bool is_bare =
            is_exactly(memory_of(owner), cupy.unowned_memory) && keeper_of(owner).is_none();
        if (is_bare || !is_plain(owner)) return 0;
        if (!is_exactly(memory_of(owner), cupy.pooled_memory) &&
            is_watched(attribute(held_by(owner), NAME("base"))))
            return 0;
        return to_size(attribute(memory_of(owner), NAME("size")), "size");
    }

    bool graph_keeps(const Owner& owner, Stream& stream, const Capture& capture) const override {
        return is_exactly(memory_of(owner), cupy.allocated_memory) &&
               cupy_blocks.is_temporary(start_of(owner), stream, capture);
    }

private:
    static nb::handle memory_of(const Owner& owner) {
        return static_cast<PyObject*>(owner.memory());
    }
    static void* start_of(const Owner& owner) {
        return to_pointer(attribute(memory_of(owner), NAME("ptr")), "ptr");
    }

    // Nothing but its memory can depend on the array's own end.
    static bool is_plain(const Owner& owner) {
        return is_exactly(held_by(owner), cupy.ndarray) && !is_watched(held_by(owner));
    }

    // What keeps memory that CuPy does not own alive. None for any other.
    static nb::object keeper_of(const Owner& owner) {
        if (!is_exactly(memory_of(owner), cupy.unowned_memory) || cupy.owner.is_none())
            return nb::none();
        return attribute(memory_of(owner), cupy.owner.ptr());
    }
} const pool;

// CuPy's pool collects garbage before it gives up, which is our chance to give its blocks back.
PyObject* answer_collection(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
    try {
        if (count == 2 && releases::may_reclaim() &&
            !PyUnicode_CompareWithASCIIString(arguments[0], "stop") &&
            to_integer(nb::handle(arguments[1])["generation"], "generation") == 2 &&
            native_caller_is("cupy/cuda/memory.")) {
            releases::reclaim();
        }
    } catch (const std::exception& error) {
        if (!embedder->keep_interrupt()) report_failure(error.what());
    }
    Py_RETURN_NONE;
}

// Its attributes are quicker to read than its capsule, and can name every dtype.
bool import_array(nb::handle array, nb::handle stream, View& view) {
    const DType& dtype = to_dtype(attribute(array, NAME("dtype")));
    Dims shape = to_dims(attribute(array, NAME("shape")), "shape");
    const nb::object data = attribute(array, NAME("data"));
    Described seen{
        to_pointer(attribute(data, NAME("ptr")), "the data pointer"),
        !cupy.is_contiguous.is_none() && truth(attribute(array, cupy.is_contiguous.ptr()))
            ? Layout::contiguous(dtype, std::move(shape))
            : Layout::strided(dtype, std::move(shape),
                              to_dims(attribute(array, NAME("strides")), "strides")),
        {}};
    const int device = seen.layout.count ? -1 : to_device(attribute(data, NAME("device_id")));
    seen.place = locate_on_gpu(seen.layout.count ? seen.first : nullptr, device);
    seen.producer = current_cupy_stream(seen.context());
    view = adopt(std::move(seen), stream,
                 Owner::array(pool, own(array), own(attribute(data, NAME("mem")))));
    return true;
}

}  // namespace

Ref<Stream> current_cupy_stream(Context& context) {
    const nb::object current = call(cupy.current_stream, nb::int_(context.device));
    const auto handle =
        static_cast<CUstream>(to_pointer(attribute(current, NAME("ptr")), "stream"));
    return stream_from_handle(handle, &context, current);
}

static nb::object export_array(const Buffer& buffer, nb::handle stream) {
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

nb::object try_to_cupy(const Buffer& buffer, nb::handle stream) {
    return cupy.dtypes.count(buffer.peek().layout.dtype) ? export_array(buffer, stream)
                                                         : nb::object();
}

void bind_cupy_arrays(nb::module_& module) {
    module.def(
        "register_cupy",
        [](nb::handle package, nb::handle private_names) -> Any {
            const auto keep = [](nb::object found) { return found.release(); };
            const nb::object cuda = package.attr("cuda");
            cupy.ndarray = keep(package.attr("ndarray"));
            cupy.current_stream = keep(cuda.attr("get_current_stream"));
            cupy.unowned_memory = keep(cuda.attr("UnownedMemory"));
            cupy.memory_pointer = keep(cuda.attr("MemoryPointer"));
            cupy.pooled_memory = keep(private_names.attr("pooled_memory"));
            cupy.allocated_memory = keep(private_names.attr("allocated_memory"));
            cupy.is_contiguous = keep(private_names.attr("is_contiguous"));
            cupy.owner = keep(private_names.attr("owner"));
            cupy.arena_of = keep(private_names.attr("arena_of"));
            if (!cupy.arena_of.is_none())
                cupy.chunk_offset = to_size(private_names.attr("chunk_offset"), "the offset");
            static PyMethodDef callback{
                "interop_answer_cupy",
                reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(answer_collection)),
                METH_FASTCALL, nullptr};
            nb::module_::import_("gc")
                .attr("callbacks")
                .attr("append")(checked(PyCFunction_New(&callback, nullptr)));
            return importer_capsule(import_array);
        },
        "Returns the importer of its arrays.");
    module.def(
        "export_cupy",
        [](const Buffer& buffer, nb::handle stream, bool always) -> Any {
            if (always) cupy.dtypes.insert(buffer.peek().layout.dtype);
            return export_array(buffer, stream);
        },
        "buffer"_a, "stream"_a.none(), "always"_a,
        "With `always`, to_cupy() need not ask about this dtype again.");
}

}  // namespace interop
