// Releases of wrapped memory in a tight loop.
//
// Asking the driver whether a stream is idle takes up to 1.5 µs. So once such releases come faster
// than 16 in a tick of the kernel's clock (1 to 10 ms), they gather here, and one question serves
// them all. The bounds keep what waits too small to matter to the owner's pool.
#pragma once

#include <functional>

#include "_core/block/allocation.h"

namespace interop::burst {

constexpr size_t prompt_releases = 16, max_blocks = 64, max_bytes = size_t(64) << 20;

using Batch = SmallVector<Allocation*, max_blocks>;

// Read without the lock, as a hint.
inline std::atomic<size_t> gathered{0};

// False if the caller must release the block now, and whatever take() gives along with it.
bool gather(Allocation* block) noexcept;
// Whether the tick in which the blocks were gathered has passed.
bool is_over() noexcept;
Batch take() noexcept;
// The next releases are prompt again.
void end() noexcept;
// `visit` runs under a lock.
void for_each(const std::function<void(const Allocation&)>& visit);

}  // namespace interop::burst
