#pragma once

#include "core/block/view.h"
#include "core/copy/plan.h"

namespace interop {

// Once the recorded stream waits for a write, later users need not wait for its stream as well.
template <class Enqueue>
void write_on(Stream& stream, const View& to, Enqueue enqueue) {
    if (to.block->context) readiness::end(to.bytes());
    to.begin_use(stream, true);
    ContextScope scope(stream.context);
    if (to.kind() == Kind::host) return enqueue();
    try {
        enqueue();
        if (to.block->join_on_recorded(stream)) return;
    } catch (...) {
        to.add_user(stream, Access::write);
        throw;
    }
    to.add_user(stream, Access::write);
}

// A stream on the GPU that the device memory is on.
inline Ref<Stream> home_stream(const View& view) {
    const Ref<Stream> recorded = view.block->stream();
    const int device = view.block->place.device;
    return recorded->context.device == device ? recorded : Context::on(device).legacy;
}

// Lets other threads run meanwhile, unless it is too short for that.
inline void copy_on_host(const View& to, const char* from, const Plan& plan) {
    std::optional<Unlocked> unlocked;
    if (to.layout.nbytes() > 65536) unlocked.emplace();
    copy_on_host(to.data, from, plan);
}

// Below this, a program whose copies and fills the driver can do is spared loading the kernels.
constexpr int64_t small_transfer = 64 << 10;

}  // namespace interop
