#include "core/release/rejoin.h"

#include "core/cuda/capture_hooks.h"
#include "core/cuda/waits.h"

namespace interop {
namespace {

// CUDA itself orders the default streams, and a consumer with no handle never said where it runs.
bool is_beside(const User& user) {
    const Stream& stream = *user.stream;
    return stream.handle && !stream.is_default() && is_covered(stream) && stream.context.alive();
}

}  // namespace

bool is_in_use(const Owner& owner) {
    if (!embedder->entered() || !owner.witness()) return true;
    if (owner.pool()) return owner.pool()->is_in_use(owner);
    return embedder->references(owner.witness()) > 1 || embedder->is_view_in_use(owner.witness());
}

void rejoin(const Allocation& block, bool may_fence) {
    const Users& users = block.released_users();
    if (!block.context->alive() || std::none_of(users.begin(), users.end(), is_beside) ||
        !is_in_use(block.owner))
        return;
    Stream& home = *block.context->legacy;
    for (const User& user : users) {
        if (!is_beside(user)) continue;
        Stream& consumer = *user.stream;
        if (consumer.tied()) {
            const NoNewCapture pass(NoNewCapture::or_wait);
            if (!consumer.capture()) follow(home, consumer);
        } else if (may_fence || intercepts_every_capture()) {
            if (const NoCapture granted(consumer.context); granted)
                follow(home, fence_now(consumer.context, granted));
        }
    }
}

}  // namespace interop
