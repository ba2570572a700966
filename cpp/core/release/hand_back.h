// Passes the wait for a released array's users on to its pool. It needs the interpreter's lock.
#pragma once

#include "core/block/allocation.h"
#include "core/release/pooled.h"

namespace interop {

class HandBack {
public:
    // The block's owner is an array. Only a pool of ours can wait for a fence that is still to be
    // recorded, so with one of those the library is not asked.
    explicit HandBack(Allocation& block, bool awaits_fence = false);

    // Whether the pool will now wait for the stream.
    bool add(Stream& stream);
    // The same for the marks of the streams that it did not take. A lasting stream of ours waits
    // for those, and stands in for them.
    bool add_stand_in(const Marks& marks);

    // Whether the pool that waits is the library's own, and not ours.
    bool is_pooled() const { return !told_.empty(); }
    // If so: what the memory policy has to hear when the array ends.
    Pooled pooled() const;

private:
    Allocation& block_;
    Ref<Allocation> ours_;
    bool is_open_ = false, records_streams_ = false;
    Streams told_;
};

}  // namespace interop
