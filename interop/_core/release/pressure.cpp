// Keeps the arrays that only we still hold to a few, by slowing their producer down.
#include "_core/cuda/fence.h"
#include "_core/release/queue.h"

namespace interop {

bool ReleaseQueue::is_too_much(const Loans::Stranded& stranded) const {
    return stranded.arrays >= max_held_arrays && stranded.bytes >= small_change;
}

// After a release. It never blocks, so it serves only pools that take a block behind a stream wait.
void ReleaseQueue::return_older_loans(const Loan& newest) noexcept {
    if (loans_.bytes() < small_change) return;
    try {
        for (Key key = 0; !key || end_wait_on_stream(key);) {
            Lock lock(mutex_);
            Loans::Stranded stranded = loans_.stranded_on(newest.stream);
            if (!stranded.oldest || stranded.oldest == newest.array) return;
            // The next of a series, which the program is about to drop too.
            if (loans_.is_shared(newest) && newest.bytes >= stranded.oldest_bytes) {
                ++stranded.arrays;
                stranded.bytes += newest.bytes;
            }
            if (!is_too_much(stranded)) return;
            key = stranded.oldest_key;
        }
    } catch (const std::exception& error) {
        report_stall(error);
    }
}

// A loan that another thread is giving back no longer counts, but its pool does not have it yet.
// The wait is bounded, because that thread may want a lock that our caller holds.
void ReleaseQueue::wait_for_returning_loan() {
    if (!returning_loan_.load(std::memory_order_relaxed) || Succession::ticket) return;
    const uint64_t ticket = returning_loan_.exchange(0);
    const auto is_back = [&] {
        run_tasks();
        return locked([&] { return !in_hand_.count(ticket); });
    };
    wait_until(is_back, std::chrono::seconds(1));
}

void ReleaseQueue::make_room(const Stream& recorded) {
    while (loans_.bytes() >= small_change / 2 && !deferring() &&
           !Exclusion::any(Exclusion::capture) && !exiting) {
        const Loans::Stranded stranded =
            locked([&] { return loans_.stranded_on(recorded.serial); });
        // The next release could not take one, and may need it.
        if (stranded.bytes >= small_change / 2) take_fences();
        if (!is_too_much(stranded)) break;
        {
            Lock lock(mutex_);
            const Held* oldest = held_.find(stranded.oldest_key);
            if (oldest && !oldest->all_recorded()) break;
        }
        if (!end_wait_on_stream(stranded.oldest_key)) end_wait_on_host(stranded.oldest_key);
    }
    wait_for_returning_loan();
}

}  // namespace interop
