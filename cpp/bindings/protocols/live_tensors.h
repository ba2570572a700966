// The DLPack tensors that consumers hold, by their data pointer. That is all that a consumer's
// array shows, so it is how word of a new stream finds the block.
#pragma once

#include "core/block/allocation.h"

namespace interop::live_tensors {

// The tensor has a share of `block` from before the first call until after the second.
void add(const void* data, Allocation& block);
void remove(const void* data, Allocation& block) noexcept;
// Those under the tensors at that address.
SmallVector<Ref<Allocation>, 2> blocks_at(const void* data);

}  // namespace interop::live_tensors
