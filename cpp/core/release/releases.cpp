#include "core/release/releases.h"

#include "core/block/releasing.h"
#include "core/release/queue.h"

namespace interop::releasing {

void begin(Allocation& block) noexcept { release_queue.release(block); }
void begin_later(Allocation& block) noexcept { release_queue.release_later(block); }
void resume(Allocation& block) noexcept { release_queue.resume_queued(block); }
void skip_users(Allocation& block) { release_queue.skip_users(block); }

}  // namespace interop::releasing

namespace interop::releases {

void poll() noexcept { release_queue.poll(); }
void poll_all() noexcept { release_queue.poll_all(); }
void drain() { release_queue.drain(); }

bool may_reclaim() { return release_queue.is_waiting() || release_queue.large_frees.any(); }

void reclaim() {
    drain();
    release_queue.large_frees.settle_all();
}

void drain_without_interpreter() {
    drain();
    if (release_queue.catch_up()) drain();
}

void release_in_deleter(Allocation& block) noexcept { release_queue.release_in_deleter(block); }
void let_linger(Resource& resource) { release_queue.let_linger(resource); }

void set_max_held_bytes(size_t bytes) { release_queue.policy.max_held_bytes = bytes; }

ByteCounts before_wrap(Stream& recorded, size_t bytes) {
    return release_queue.policy.before_wrap(recorded, bytes);
}

void before_allocation(const Stream& stream, size_t bytes) {
    release_queue.policy.before_allocation(stream, bytes);
}

}  // namespace interop::releases
