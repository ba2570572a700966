// The steps from which the adapters build Buffer.to_*().
#include <nanobind/stl/pair.h>

#include "core/release/releases.h"
#include "bindings/buffer/buffer.h"

namespace interop {
namespace {

BufferObject lend(const Buffer& buffer, nb::handle stream, bool roaming, bool reads_there) {
    View view = open_for_gpu(buffer);
    view.lend(*stream_for(view, stream));
    if (roaming)
        view.add_user(*view.block->context->anyone, reads_there ? Access::read : Access::keep);
    return make_buffer(std::move(view));
}

BufferObject lend_to_host(const Buffer& buffer, nb::handle stream) {
    View view = buffer.open();
    if (view.kind() == Kind::device) {
        fail<BufferError>(
            "the host cannot read device memory. Pass copy=None, or use copy_to() or "
            "numpy.array(buffer)");
    }
    releases::poll();
    if (!stream.is_none()) {
        const Ref<Stream> named = stream_for(view, stream);
        view.add_user(*named, view.lent_access());
        named->sync();
    }
    view.lend_to_host();
    return make_buffer(std::move(view));
}

}  // namespace

View open_for_gpu(const Buffer& buffer) {
    View view = buffer.open();
    if (view.kind() == Kind::host) {
        if (!device_count())
            fail<BufferError>(
                "this is host memory, and there is no usable GPU to copy it to (`interop info` "
                "says why). Use to_numpy(), or a library that has host arrays");
        fail<BufferError>(
            "a GPU cannot use host memory. Pass copy=None, copy it into interop.empty(...) with "
            "copy_from(), "
            "or allocate it from PinnedMemoryResource");
    }
    view.require_aligned();
    if (!std::exchange(buffer.has_polled, false)) releases::poll();
    return view;
}

void bind_lending(nb::module_& module) {
    module.def("lend", lend, "buffer"_a, "stream"_a.none(), "roaming"_a = false,
               "reads_there"_a = false,
               "A share for a consumer on `stream`. A roaming one may use other streams too, and "
               "with `reads_there` is known to.");
    module.def(
        "roam",
        [](const Buffer& buffer) {
            View view = open_for_gpu(buffer);
            view.block->add_user(*view.block->context->anyone, Access::keep);
            return make_buffer(std::move(view));
        },
        "A share for a consumer that may use any stream, with no wait.");
    module.def("lend_to_host", lend_to_host, "buffer"_a, "stream"_a.none(),
               "A share for a consumer on the host.");
    module.def(
        "extent",
        [](const Buffer& buffer) {
            return std::pair(buffer.peek().layout.low, buffer.view.layout.high);
        },
        "The bytes that the Buffer touches, relative to its first element.");
    module.def(
        "address_of",
        [](const Buffer& buffer) {
            buffer.peek().block->expose();
            return reinterpret_cast<uintptr_t>(buffer.view.data);
        },
        "As `handle`, for a caller that writes nothing there without an export.");
    module.def(
        "is_aligned", [](const Buffer& buffer) { return buffer.peek().is_aligned(); },
        "Whether a GPU can read its elements where they are.");
    module.def("legacy_capsule", [](const Buffer& lent, bool on_host) {
        const View view = lent.open();
        return make_capsule(view, plain_device(view, on_host), false);
    });
}

}  // namespace interop
