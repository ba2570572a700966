// For a library that cannot use an array as it likes until every DLPack tensor of it has been
// deleted. A program that has waited for the consumer expects that to be so by its next statement,
// which is too soon for a poll.
#pragma once

#include "core/block/allocation.h"
#include "core/cuda/mark.h"

namespace interop {

// Whether the owner is such a tensor, and the program still has the array.
bool is_pinning(const Owner& owner);
// Has the released block's tensor deleted from the streams themselves, behind the marks, which
// stalls each for a moment. The owner keeps the array. Does nothing where a capture is in the way.
void unpin_behind(Allocation& block, const Marks& marks);

}  // namespace interop
