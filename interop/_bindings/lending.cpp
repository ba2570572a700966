// The steps from which the adapters build Buffer.to_*().
#include <nanobind/stl/pair.h>

#include "_core/release.h"
#include "buffer.h"

namespace interop {
namespace {

BufferObject lend(const Buffer& buffer, nb::handle stream, bool roaming) {
    View view = buffer.open();
    if (view.kind() == Kind::host) {
        fail<BufferError>(
            "a GPU cannot use host memory. Copy it into interop.empty(...) with copy_from(), "
            "or allocate it from PinnedMemoryResource");
    }
    view.require_aligned();
    poll();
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

}  // namespace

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
        return export_exchange(view, plain_device(view, on_host), exchange_api(api));
    });
}

}  // namespace interop
