// A program that keeps an array on its library's default stream has asked for no overlap there. So
// when a consumer on another stream lets go of the array, the default stream waits for it.
#pragma once

#include "core/block/allocation.h"

namespace interop {

// Whether the program may still have the owner's memory. True where we cannot tell.
bool is_in_use(const Owner& owner);
// For a block whose last share has just gone. A consumer whose stream we could not keep takes the
// fence.
void rejoin(const Allocation& block, bool may_fence);

}  // namespace interop
