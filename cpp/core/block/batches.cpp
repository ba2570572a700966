#include "core/block/batches.h"

#include <algorithm>

namespace interop {

// A program drops a batch all at once, or replaces its arrays one at a time. In the second case,
// the batch is what came and went during one array's life. Arrays that stay are part of neither.
void Batches::note_drop(size_t bytes, std::optional<ByteCounts> known) {
    const ByteCounts before = now(), counts_at_wrap = known.value_or(before);
    const size_t dropped = before.dropped + bytes;
    dropped_.store(dropped, std::memory_order_relaxed);
    run_ = before.wrapped == run_began_ ? run_ + bytes : bytes;
    run_began_ = before.wrapped;
    // The last bound is for small arrays that outlive many batches, as a list of losses does.
    const size_t replaced = std::min(
        {before.wrapped - counts_at_wrap.wrapped, dropped - counts_at_wrap.dropped, 16 * bytes});
    const Peak peak{std::max(run_, replaced), dropped + 2 * run_};
    while (!peaks_.empty() && peaks_.front().until < dropped) peaks_.pop_front();
    while (!peaks_.empty() && peaks_.back().bytes <= peak.bytes) peaks_.pop_back();
    if (peaks_.empty() || peaks_.back().until < peak.until) peaks_.push_back(peak);
}

}  // namespace interop
