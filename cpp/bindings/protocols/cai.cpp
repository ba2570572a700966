// Export through the CUDA Array Interface. Import is in interop/_arrays/importers.py.
#include <algorithm>

#include "common/observer.h"
#include "core/cuda/side_streams.h"
#include "core/release/releases.h"
#include "bindings/buffer/buffer.h"
#include "bindings/libraries/consumer.h"

namespace interop {
namespace {

// The interface names one stream, which must cover everything that a reader has to wait for.
// Joining that on the recorded stream would stall the producer.
Ref<Stream> covering_stream(const View& view) {
    Ref<Stream> recorded = view.block->stream();
    if (!view.block->has_other_users(view.awaited_access()) && !recorded->capture())
        return recorded;
    Ref<Stream> join = side_stream(*view.block->context, view.block.get());
    view.block->order(*join, view.awaited_access(), true);
    return join;
}

// The entries that depend on the dtype. Where there are none, `hasattr` must say no.
nb::dict describe_elements(const View& view) {
    try {
        view.require_aligned();
        return nb::cast<nb::dict>(hook(NAME("cai_type"), numpy_dtype(*view.layout.dtype)));
    } catch (const BufferError& error) {
        raise(no_interface_error, error.what());
    } catch (const nb::python_error& error) {
        if (!error.matches(PyExc_BufferError)) throw;
        raise(no_interface_error, str_of(error.value()));
    }
}

void order_reader(const View& view, Stream& stream) {
    view.block->order(stream, view.awaited_access(), true);
    view.block->add_user(stream, Access::keep);
}

// Some readers ignore the stream that we name, and a capturing one could not wait for it. True if
// the reader is capturing.
bool order_likely_readers(const View& view) {
    Allocation& block = *view.block;
    SmallVector<Ref<Stream>, 2> capturing, heedless;
    for (nb::handle current : hook(NAME("cai_reader_streams"), nb::int_(block.place.device))) {
        Ref<Stream> stream = to_stream(current[0], block.context);
        if (stream->handle != CU_STREAM_LEGACY && stream->capture()) {
            capturing.push_back(std::move(stream));
        } else if (truth(current[1])) {
            heedless.push_back(std::move(stream));
        }
    }
    for (const Ref<Stream>& stream : heedless) {
        // Nothing may read on the legacy stream while this thread's capture blocks it.
        if (capturing.empty() || !stream->capture()) order_reader(view, *stream);
    }
    for (const Ref<Stream>& stream : capturing) order_reader(view, *stream);
    return !capturing.empty();
}

}  // namespace

nb::dict export_cai(Buffer& self) {
    const View view = self.open();
    const Layout& layout = view.layout;
    Allocation& block = *view.block;
    if (view.kind() == Kind::host)
        raise(PyExc_AttributeError, "host memory has no __cuda_array_interface__");
    nb::dict interface = describe_elements(view);
    check_strides_for_cai(layout);
    block.context->legacy->require_usable();
    releases::poll();

    const bool capturing = order_likely_readers(view);
    const Ref<Stream> named = capturing ? block.stream() : covering_stream(view);
    view.add_user(*block.context->cai_readers, view.lent_access());
    block.end_privacy();
    observe(Sight::lent, view.data + layout.low, layout.high - layout.low);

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
