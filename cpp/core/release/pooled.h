// Arrays whose pool has taken over the wait for their users. We hold none of their memory, but the
// pool cannot reuse it yet, so the memory policy has to hear of their end.
#pragma once

#include "core/block/owner.h"
#include "core/release/ledger.h"

namespace interop {

using Streams = SmallVector<Ref<Stream>, 2>;

struct Pooled {
    Ref<Ledger> ledger;
    const ArrayPool* pool;
    const void* identity;
    size_t bytes;
    std::optional<ByteCounts> counts_at_wrap;
    // Those that the pool waits for. There is at least one, and all are lasting.
    Streams streams;
    // A fence stands for its consumer, and no stream works beside the producer's that we know of.
    bool is_serial = false;
};

// Tells the policy when the owner's array ends, once however often this is called. It needs the
// interpreter's lock.
void watch_pooled(const Owner& owner, Pooled array);

}  // namespace interop
