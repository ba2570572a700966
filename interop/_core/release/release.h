// What happens to a block after its last share has gone.
//
//   released -> postponed (a capture or defer_cleanup() is open) -> released again
//            -> held (a user may still be running)               -> idle
//            -> idle -> given back, in a task if that needs the interpreter
//
// A step that fails is reported and tried once more, and then the block is leaked: it is never
// freed on a guess, and never given back twice.
#pragma once

#include <functional>

#include "_core/block/allocation.h"

namespace interop {

// `unset` stands for a quarter of the device's memory.
constexpr size_t unset = ~size_t(0);
inline std::atomic<size_t> max_held_bytes{unset};
constexpr size_t max_held_blocks = 16384;
size_t held_budget() noexcept;

// For a thread that may not call CUDA. The release is left to a later poll().
void drop_without_cuda(Allocation* block) noexcept;

// Moves waiting blocks along. Every explicit call does this; it blocks only past the budget.
void poll() noexcept;
// The same, but looks at every stream.
void poll_all() noexcept;
// Waits for every block, except those that an open capture or defer_cleanup() keeps back.
void drain();

void begin_deferral() noexcept;
void end_deferral() noexcept;

// Every block that is held or postponed. `visit` runs under a lock.
void for_each_waiting(const std::function<void(const Allocation&)>& visit);

}  // namespace interop
