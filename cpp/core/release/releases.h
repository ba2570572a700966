// What the rest of the program may ask of the release queue. queue.h has the queue itself.
#pragma once

#include "core/block/allocation.h"

namespace interop::releases {

// Moves waiting blocks along. Every explicit call does this; it blocks only past the budget.
void poll() noexcept;
// The same, but looks at every stream.
void poll_all() noexcept;
// Waits for every block released before the call, and for those that only they kept alive.
// What an open capture or defer_cleanup() keeps back stays.
void drain();

// For a library that has run out: whether reclaim() could give it anything.
bool may_reclaim();
// Drains, and has the driver pass on what we have freed.
void reclaim();
// Drains for an allocator hook, which cannot run tasks, and so has another thread run them.
void drain_without_interpreter();

// The block's last share has gone in a consumer's deleter.
void release_in_deleter(Allocation& block) noexcept;
// The resource keeps a few freed blocks from another library's pool. It is told to return them
// when it has not been used for a moment, and by poll_all() and drain().
void let_linger(Resource& resource);

// These three are the memory policy's. policy.h describes them.
void set_max_held_bytes(size_t bytes);
ByteCounts before_wrap(Stream& recorded, size_t bytes);
void before_allocation(const Stream& stream, size_t bytes);

}  // namespace interop::releases
