// Copies and fills.
#include <algorithm>

#include "bindings/resources/defaults.h"
#include "bindings/runtime/docstrings.h"
#include "core/copy/plan.h"
#include "core/copy/transfer.h"
#include "core/cuda/side_streams.h"
#include "core/cuda/waits.h"

namespace interop {
namespace {

using Self = nb::pointer_and_handle<Buffer>;

void copy_to(Self self, nb::handle target, nb::handle stream, bool non_blocking) {
    self.p->peek();
    if (as_buffer(target) || !truth(hook(NAME("copy_to_swapped"), self.h, target, stream)))
        transfer(*self.p, target, stream, false, non_blocking);
}

void fill_with(const Buffer& self, nb::handle value, nb::handle stream) {
    const View view = self.open();
    releases::poll();
    nb::object element = hook(NAME("element_bytes"), value, numpy_dtype(*view.layout.dtype));
    fill(view, PyBytes_AS_STRING(element.ptr()), stream_for(view, stream).get());
    note_write(view);
}

BufferObject zeros(nb::handle shape, nb::handle dtype, nb::handle stream, nb::handle mr,
                   nb::handle device_id) {
    BufferObject made = empty(shape, dtype, stream, mr, device_id);
    const View& view = as_buffer(made)->view;
    fill({view.block, view.data, byte_layout(view.layout.nbytes())}, "",
         stream_for(view, nb::none()).get());
    return made;
}

// With NumPy's meaning of `order`.
Layout compact(const Layout& layout, std::string_view order) {
    const auto reversed = [](Layout flipped) {
        std::reverse(flipped.shape.begin(), flipped.shape.end());
        std::reverse(flipped.strides.begin(), flipped.strides.end());
        return flipped;
    };
    if (order != "C" && order != "F" && order != "A" && order != "K")
        fail("order must be 'C', 'F', 'A' or 'K', not '", order, "'");
    if (order == "C" || (order != "F" && layout.is_c_contiguous()))
        return Layout::contiguous(*layout.dtype, layout.shape);
    const Layout flipped = reversed(layout);
    if (order == "F" || flipped.is_c_contiguous())
        return reversed(Layout::contiguous(*layout.dtype, flipped.shape));
    return order == "A" ? compact(layout, "C") : in_same_order(layout);
}

// Where the copy is made: on the caller's stream, or else on the source's, if `resource` can
// allocate there. None leaves it to the resource.
nb::object allocation_stream_for(const View& source, nb::handle resource, nb::handle stream) {
    if (!allocation_stream(resource, nb::none())) return nb::none();
    if (!stream.is_none() || source.kind() == Kind::host) return nb::borrow(stream);
    const Ref<Stream> recorded = stream_for(source, stream);
    const int device = to_device(attribute(resource, NAME("device_id")));
    return device < 0 || device == recorded->context.device ? stream_object(recorded.get())
                                                            : nb::none();
}

View duplicate_as(Layout layout, const View& source, nb::handle resource, nb::handle stream) {
    to_resource(resource);
    const BufferObject bytes =
        empty(nb::int_(layout.nbytes()), numpy_dtype(byte_dtype()),
              allocation_stream_for(source, resource, stream), resource, nb::none());
    View made = as_buffer(bytes)->open();
    made.layout = std::move(layout);
    copy(made, source,
         copying_stream(made, source, made.kind() == Kind::host ? source : made, stream).get(),
         scratch);
    return made;
}

BufferObject copy_of(Self self, nb::str order, nb::handle stream, nb::handle mr) {
    const View source = self.p->open();
    Layout layout = compact(source.layout, str_of(order));
    const nb::object resource = mr.is_none() ? hook(NAME("resource_like"), self.h) : nb::borrow(mr);
    return make_buffer(duplicate_as(std::move(layout), source, resource, stream));
}

BufferObject contiguous(Self self, nb::handle stream) {
    View view = self.p->open();
    if (!view.layout.is_c_contiguous()) return copy_of(self, nb::str("C"), stream, nb::none());
    if (!stream.is_none()) view.lend(*stream_for(view, stream));
    return make_buffer(std::move(view));
}

}  // namespace

Ref<Allocation> scratch(size_t size, Stream& stream) {
    return allocate_for(Requester::interop, default_resource(stream.context.device), size,
                        stream.context, &stream);
}

Ref<Stream> copying_stream(const View& to, const View& from, const View& side,
                           nb::handle argument) {
    Ref<Stream> usual = stream_for(side, argument);
    if (!argument.is_none() || to.kind() != Kind::host || !from.ready()) return usual;
    if (const NoNewCapture pass; !pass || usual->capture() || usual->is_idle()) return usual;
    return side_stream(usual->context, from.block.get());
}

void make_safe_to_use(const View& array, const Users& producers, Stream& worker, bool may_block) {
    const auto wait_on_host = [&] {
        if (may_block) worker.sync();
    };
    if (array.kind() == Kind::pinned) return wait_on_host();
    if (array.kind() == Kind::host || worker.capture()) return;
    // DLPack does not show the producer's stream.
    if (!array.block->owner.object() && !array.readonly) return wait_on_host();
    for (const User& producer : producers) {
        if (producer.stream->tied()) continue;
        if (producer.stream->handle) {
            follow(*producer.stream, worker);
        } else {
            wait_on_host();
        }
    }
}

View duplicate(const View& source, nb::handle resource, nb::handle stream) {
    return duplicate_as(compact(source.layout, "C"), source, resource, stream);
}

void transfer(const Buffer& self, nb::handle other, nb::handle stream_argument, bool inward,
              bool non_blocking) {
    const View mine = self.open();
    releases::poll();
    const Buffer* buffer = as_buffer(other);
    const View theirs = buffer   ? buffer->open()
                        : inward ? wrap_to_read(other)
                                 : wrap(other, nb::none());
    const Ref<Stream> stream =
        copying_stream(inward ? mine : theirs, inward ? theirs : mine,
                       mine.kind() == Kind::host ? theirs : mine, stream_argument);
    const Users producers = buffer || !theirs.block->context ? Users() : theirs.block->producers();
    const View& target = inward ? mine : theirs;
    copy(target, inward ? theirs : mine, stream.get(), scratch);
    note_write(target);
    if (!buffer && stream) make_safe_to_use(theirs, producers, *stream, !non_blocking);
    if (!inward) mine.block->require_whole();
}

void bind_copies(nb::module_& module, nb::class_<Buffer>& type) {
    const auto stream = "stream"_a = nb::none();
    const auto mr = "mr"_a = nb::none();
    const auto non_blocking = "non_blocking"_a = false;
    type.def(
            "copy_from",
            [](const Buffer& self, nb::handle src, nb::handle on, bool at_once) {
                transfer(self, src, on, true, at_once);
            },
            "src"_a.none(), nb::kw_only(), stream, non_blocking, doc::copy_from)
        .def("copy_to", copy_to, "dst"_a.none(), nb::kw_only(), stream, non_blocking, doc::copy_to)
        .def("fill", fill_with, "value"_a.none(), nb::kw_only(), stream, doc::fill)
        .def("copy", copy_of, nb::kw_only(), "order"_a = "C", stream, mr, doc::copy)
        .def("contiguous", contiguous, nb::kw_only(), stream, doc::contiguous);
    module.def("zeros", zeros, "shape"_a.none(), "dtype"_a.none(), nb::kw_only(), stream, mr,
               "device_id"_a = nb::none(), doc::zeros);
}

}  // namespace interop
