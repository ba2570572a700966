#include "bindings/buffer/buffer.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>

#include "bindings/runtime/docstrings.h"
#include "core/release/releases.h"
#include "core/resources/allocate.h"

namespace interop {
namespace {

using Tuple = nb::typed<nb::tuple, int, nb::ellipsis>;

BufferObject view(const Buffer& self, nb::handle dtype, nb::handle shape, nb::handle strides,
                  nb::handle offset, bool readonly) {
    const View whole = self.open();
    const auto dims = [](nb::handle value, const char* what) {
        return value.is_none() ? std::nullopt : std::optional(to_dims(value, what));
    };
    View part = whole.reinterpret(dtype.is_none() ? *whole.layout.dtype : to_dtype(dtype),
                                  dims(shape, "shape"), dims(strides, "strides"),
                                  to_integer(offset, "offset"));
    part.readonly |= readonly;
    return make_buffer(std::move(part));
}

Ref<Stream> named_stream(const View& view, nb::handle stream) {
    if (stream.is_none()) raise(PyExc_TypeError, "stream: expected a stream, not None");
    return stream_for(view, stream);
}

void record_stream(const Buffer& self, nb::handle stream) {
    const View view = self.open();
    view.add_user(*named_stream(view, stream), view.lent_access());
    view.block->end_privacy();
    view.block->rejoins = false;
}

void set_deallocation_stream(const Buffer& self, nb::handle stream) {
    const View view = self.open();
    view.block->set_stream(*named_stream(view, stream));
}

void close(Buffer& self, nb::handle stream) {
    if (self.closed) return;
    if (!stream.is_none()) set_deallocation_stream(self, stream);
    self.close();
    releases::poll();
}

nb::typed<nb::tuple, int, int, std::optional<PyStream>> release(Buffer& self) {
    const auto require_sole_owner = [&] {
        const Allocation& block = *self.peek().block;
        if (!block.owner.resource()) {
            fail<BufferError>(
                "this Buffer does not own its memory: it was wrapped, not made by a resource");
        }
        if (block.bytes() != block.size) {
            fail<BufferError>("this memory has grown, so no one pointer and size describe it");
        }
        if (!block.unique() || !self.cai_streams.empty()) {
            fail<BufferError>(
                "the memory may still be shared with a view, a capsule, a graph or a "
                "consumer's array, so it cannot be released");
        }
    };
    require_sole_owner();
    Ref<Stream> stream;
    if (self.view.kind() != Kind::host) {
        const View view = self.open();
        stream = stream_for(view, nb::none());
        view.block->join_users();
    }
    require_sole_owner();
    Allocation& block = *self.view.block;
    nb::object result =
        nb::make_tuple(from_pointer(block.pointer), block.size, stream_object(stream.get()));
    hand_over(block);
    self.close();
    return nb::steal<nb::tuple>(result.release());
}

nb::str repr(const Buffer& self) {
    if (self.is_closed()) return nb::str("<interop.Buffer, closed>");
    const View& view = self.view;
    const char* kinds[] = {"host", "device", "pinned", "managed"};
    const std::string gpu =
        view.kind() == Kind::host ? "" : text(" of GPU ", view.block->place.device);
    return nb::str(text("<interop.Buffer ", view.layout.dtype->name, " ",
                        describe(view.layout.shape), " at ", static_cast<void*>(view.data), " in ",
                        kinds[int(view.kind())], " memory", gpu,
                        view.readonly ? ", read-only>" : ">")
                       .c_str());
}

void bind_properties(nb::class_<Buffer>& type) {
    using Self = const Buffer&;
    type.def_prop_ro(
            "handle",
            [](Self self) {
                self.peek().block->show_address();
                return reinterpret_cast<uintptr_t>(self.view.data);
            },
            "The address of the first element.")
        .def_prop_ro("nbytes", [](Self self) { return self.peek().layout.nbytes(); })
        .def_prop_ro(
            "size", [](Self self) { return self.peek().layout.count; }, "The number of elements.")
        .def_prop_ro("ndim", [](Self self) { return self.peek().layout.shape.size(); })
        .def_prop_ro("shape", [](Self self) -> Tuple { return to_tuple(self.peek().layout.shape); })
        .def_prop_ro(
            "strides", [](Self self) -> Tuple { return to_tuple(self.peek().layout.strides); },
            "In bytes.")
        .def_prop_ro("dtype",
                     [](Self self) -> Any { return numpy_dtype(*self.peek().layout.dtype); })
        .def_prop_ro("readonly", [](Self self) { return self.peek().readonly; })
        .def_prop_ro("is_c_contiguous",
                     [](Self self) { return self.peek().layout.is_c_contiguous(); })
        .def_prop_ro("is_closed", [](Self self) { return self.is_closed(); })
        .def_prop_ro("is_host_accessible",
                     [](Self self) { return self.peek().kind() != Kind::device; })
        .def_prop_ro("is_device_accessible",
                     [](Self self) { return self.peek().kind() != Kind::host; })
        .def_prop_ro(
            "device_id",
            [](Self self) {
                const int device = self.peek().block->place.device;
                return device < 0 ? std::nullopt : std::optional(device);
            },
            "The GPU, or None for host memory.")
        .def_prop_ro(
            "memory_resource",
            [](Self self) -> Any {
                const Owner& owner = self.peek().block->owner;
                return owner.resource() && owner.object() ? nb::borrow(held_by(owner)) : nb::none();
            },
            "The resource that gets the memory back, or None if it is wrapped.")
        .def_prop_ro(
            "deallocation_stream",
            [](Self self) -> std::optional<PyStream> {
                Ref<Stream> stream = self.peek().block->stream();
                return stream ? std::optional(PyStream{stream}) : std::nullopt;
            },
            "The recorded stream, on which the memory is freed. None for host memory.");
}

void bind_travel(nb::class_<Buffer>& type) {
    using Self = nb::pointer_and_handle<Buffer>;
    type.def(
            "share", [](Self self) -> Any { return hook(NAME("share"), self.h); }, doc::share)
        .def("__reduce_ex__",
             [](Self self, nb::handle protocol) -> Any {
                 return hook(NAME("reduce"), self.h, protocol);
             })
        .def("__copy__", [](Self self) -> Any { return hook(NAME("duplicate"), self.h); })
        .def(
            "__deepcopy__",
            [](Self self, nb::handle) -> Any { return hook(NAME("duplicate"), self.h); },
            "memo"_a.none());
}

void bind_protocols(nb::class_<Buffer>& type) {
    const auto stream = "stream"_a = nb::none();
    type.def("__dlpack__", export_dlpack, nb::kw_only(), stream, "max_version"_a = nb::none(),
             "dl_device"_a = nb::none(), "copy"_a = nb::none(), doc::dlpack)
        .def("__dlpack_device__",
             [](const Buffer& self) {
                 const DLDevice device = dlpack_device(self.peek());
                 return std::pair<int, int>(device.device_type, device.device_id);
             })
        .def_prop_ro(
            "__cuda_array_interface__",
            [](Buffer& self) -> nb::typed<nb::dict, nb::str, Any> { return export_cai(self); },
            "Version 3. Once it is read, this object keeps its share until it dies.");
}

}  // namespace

void Buffer::close() noexcept {
    closed = true;
    if (cai_streams.empty()) {
        view.block = {};
    } else {
        closed_but_sharing.insert(this);
    }
}

Ref<Stream> stream_in(const Allocation& block, nb::handle stream) {
    Ref<Stream> resolved = to_stream(stream, block.context);
    if (resolved->handle == CU_STREAM_LEGACY) resolved->require_usable();
    return resolved;
}

Ref<Stream> stream_for(const View& view, nb::handle stream) {
    if (view.kind() == Kind::host) {
        require_no_stream(stream);
        return {};
    }
    if (!stream.is_none()) return stream_in(*view.block, stream);
    Ref<Stream> recorded = view.block->stream();
    recorded->require_usable();
    return recorded;
}

void bind_buffer(nb::module_& module) {
    nb::class_<Buffer> type(module, "Buffer", nb::is_final(), nb::is_weak_referenceable(),
                            nb::type_slots(buffer_slots), nb::pooled(), doc::buffer);
    buffer_type = reinterpret_cast<PyTypeObject*>(type.ptr());
    bind_properties(type);
    bind_protocols(type);
    bind_travel(type);
    bind_operations(module, type);
    bind_copies(module, type);
    bind_indexing(type);
    type.def_static("from_handle", from_handle, "ptr"_a, "size"_a, "mr"_a = nb::none(),
                    "owner"_a = nb::none(), nb::kw_only(), "stream"_a = nb::none(),
                    doc::from_handle)
        .def("view", view, "dtype"_a = nb::none(), "shape"_a = nb::none(), nb::kw_only(),
             "strides"_a = nb::none(), "offset"_a = 0, "readonly"_a = false, doc::view)
        .def("record_stream", record_stream, "stream"_a.none(), doc::record_stream)
        .def("set_deallocation_stream", set_deallocation_stream, "stream"_a.none(),
             doc::set_deallocation_stream)
        .def("close", close, "stream"_a = nb::none(), doc::close)
        .def("release", release, doc::release)
        .def("__enter__",
             [](nb::pointer_and_handle<Buffer> self) {
                 self.p->peek();
                 return nb::borrow<BufferObject>(self.h);
             })
        .def(
            "__exit__", [](Buffer& self, nb::args) { close(self, nb::none()); }, exit_signature)
        .def("__repr__", repr);
    collect_owner_cycles();
}

}  // namespace interop
