// Export through the CUDA Array Interface. Import is in interop/_arrays/importers.py.
#include <algorithm>

#include "_core/release/queue.h"
#include "_bindings/buffer/buffer.h"
#include "_bindings/libraries/consumer.h"

namespace interop {
namespace {

// The interface names one stream, which must cover all writers. Joining them on the recorded
// stream would stall the producer, so several get a stream of their own.
Ref<Stream> covering_stream(Buffer& self, const View& view) {
    Ref<Stream> recorded = view.block->stream();
    if (!view.block->has_other_writers() && !recorded->capture()) return recorded;
    if (!self.cai_join) self.cai_join = Stream::create(*view.block->context);
    Ref<Stream> join = self.cai_join;
    view.block->order(*join, Access::write, true);
    return join;
}

}  // namespace

nb::dict export_cai(Buffer& self) {
    const View view = self.open();
    const Layout& layout = view.layout;
    Allocation& block = *view.block;
    if (view.kind() == Kind::host)
        raise(PyExc_AttributeError, "host memory has no __cuda_array_interface__");
    view.require_aligned();
    check_strides_for_cai(layout);
    nb::dict interface = nb::cast<nb::dict>(hook(NAME("cai_type"), numpy_dtype(*layout.dtype)));
    block.context->legacy->require_usable();
    releases.poll();

    // Some readers ignore the stream that we name, and a capturing one could not wait for it.
    bool capturing = false;
    for (nb::handle current : hook(NAME("cai_reader_streams"), nb::int_(block.place.device))) {
        const Ref<Stream> stream = to_stream(current[0], block.context);
        const bool in_capture = bool(stream->capture());
        capturing |= in_capture;
        if (!in_capture && !truth(current[1])) continue;
        block.order(*stream, Access::write, true);
        block.add_user(*stream, Access::keep);
    }
    const Ref<Stream> named = capturing ? block.stream() : covering_stream(self, view);
    block.add_user(*block.context->cai_readers, view.lent_access());

    interface["version"] = 3;
    interface["shape"] = to_tuple(layout.shape);
    interface["strides"] =
        layout.is_c_contiguous() ? nb::none() : nb::object(to_tuple(layout.strides));
    interface["data"] =
        nb::make_tuple(from_pointer(layout.count ? view.data : nullptr), view.readonly);
    interface["stream"] = capturing ? nb::none() : from_pointer(named->handle);

    self.peek();  // another thread may have closed it meanwhile
    auto& kept = self.cai_streams;
    const auto is_named = [&](const Ref<Stream>& stream) { return stream.get() == named.get(); };
    if (std::none_of(kept.begin(), kept.end(), is_named)) kept.push_back(named);
    return interface;
}

}  // namespace interop
