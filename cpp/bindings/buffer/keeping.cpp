// For interop.protect(): a Buffer that is kept beside an array, for consumers that never say when
// they have finished. It has an owner only while it needs one, or the array could not end.
#include "bindings/buffer/buffer.h"

namespace interop {
namespace {

bool drop_owner(const Buffer& buffer) {
    Allocation& block = *buffer.peek().block;
    if (block.retained_by_capture()) return false;
    std::exchange(block.owner, {}).drop_now();
    return true;
}

void wait_for_users(const Buffer& buffer, bool for_all) {
    const View view = buffer.open();
    view.block->wait_on_host(for_all ? Access::keep : view.awaited_access());
}

}  // namespace

void bind_keeping(nb::module_& module) {
    module.def("drop_owner", drop_owner,
               "False if a graph has taken a share of the memory, so that the owner stays.");
    module.def("set_owner", [](const Buffer& buffer, nb::handle owner) {
        std::exchange(buffer.peek().block->owner, Owner::object(own(owner))).drop_now();
    });
    module.def("wait_for_users", wait_for_users, "buffer"_a, "for_all"_a,
               "Waits on the host for the users that an export would wait for, or for all.");
}

}  // namespace interop
