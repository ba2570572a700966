#include "core/release/hand_back.h"

#include "core/cuda/exclusion.h"
#include "core/cuda/side_streams.h"

namespace interop {

HandBack::HandBack(Allocation& block, bool awaits_fence) : block_(block) {
    // A pool may forget what it was told during a capture.
    if (Exclusion::any(Exclusion::capture)) return;
    is_open_ = true;
    const Owner& owner = block.owner;
    ours_ = owner.pool()->block_under(owner);
    records_streams_ = !ours_ && !awaits_fence && owner.pool()->records_streams(owner);
}

bool HandBack::add(Stream& stream) {
    if (ours_) {
        // A counts_at_wrap counts only on the stream that it was taken on.
        const bool is_same = ours_->stream().get() == block_.stream().get();
        ours_->take_over_user(stream, is_same ? block_.counts_at_wrap : std::nullopt);
        return true;
    }
    if (is_open_ && block_.owner.pool()->reuses_only_on(block_.owner, stream)) return true;
    // The pool uses the bare handle when the array ends, which may be much later.
    if (!records_streams_ || !stream.lasting()) return false;
    block_.owner.pool()->record_stream(block_.owner, stream);
    told_.push_back(&stream);
    return true;
}

bool HandBack::add_stand_in(const Marks& marks) {
    if (!records_streams_) return false;
    Ref<Stream> stand_in;
    for (const Ref<Mark>& mark : marks) {
        const auto is_its_stream = [&](const Ref<Stream>& told) {
            return told->serial == mark->lane;
        };
        if (std::any_of(told_.begin(), told_.end(), is_its_stream)) continue;
        if (!stand_in) stand_in = side_stream_behind(*block_.context, *mark);
        const NoNewCapture pass;
        if (!pass) return false;
        stand_in->wait(mark->event);
    }
    if (!stand_in) return true;
    stand_in->keep_handle_valid();
    return add(*stand_in);
}

Pooled HandBack::pooled() const {
    const Owner& owner = block_.owner;
    const ArrayPool& pool = *owner.pool();
    return {&Ledger::of(*block_.stream()), &pool, owner.memory(), pool.extent(owner),
            block_.counts_at_wrap,         told_};
}

}  // namespace interop
