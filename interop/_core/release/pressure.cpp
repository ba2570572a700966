// Keeps the arrays that only we still hold to a few, by slowing their producer down.
#include "_core/cuda/fence.h"
#include "_core/release/queue.h"

namespace interop {
namespace {

// Less than this is not worth a stall, however many arrays it is.
constexpr size_t small_change = size_t(32) << 20;

}  // namespace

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

void ReleaseQueue::make_room(const Stream& recorded) {
    if (loans_.bytes() < small_change / 2) return;
    while (!deferring() && !Exclusion::any(Exclusion::capture) && !exiting) {
        const Loans::Stranded stranded =
            locked([&] { return loans_.stranded_on(recorded.serial); });
        // The next release could not take one, and may need it.
        if (stranded.bytes >= small_change / 2) take_fences();
        if (!is_too_much(stranded)) return;
        {
            Lock lock(mutex_);
            const Held* oldest = held_.find(stranded.oldest_key);
            if (oldest && !oldest->all_recorded()) return;
        }
        if (!end_wait_on_stream(stranded.oldest_key)) end_wait_on_host(stranded.oldest_key);
    }
}

}  // namespace interop
