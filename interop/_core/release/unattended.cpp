// What the helper thread does for blocks that no call of the program's comes to move along.
#include "_core/base/helper.h"
#include "_core/cuda/fence.h"
#include "_core/release/queue.h"

namespace interop {
namespace {

// The program's own next call is the safer place for a fence, so it gets this long to come.
constexpr std::chrono::milliseconds fence_delay(20);

}  // namespace

void ReleaseQueue::call_helper() noexcept {
    helper::watch([]() noexcept { return releases.attend(); });
}

// Whether there is more to watch.
bool ReleaseQueue::attend() noexcept {
    if (forked || (!held_.count() && !postponed_count_)) return false;
    if (attended_.exchange(false) || deferring()) return true;
    // Asking after an event that is recorded touches no stream, so it is safe during any capture.
    settle_finished(unset);
    const bool fence_is_overdue =
        fences_wanted_ && Clock::now() - wanted_since_.load() > fence_delay;
    if ((postponed_count_ || fence_is_overdue) && !Exclusion::any(Exclusion::capture))
        embedder->enter([](void*) { releases.attend_with_interpreter(); }, nullptr);
    return true;
}

void ReleaseQueue::attend_with_interpreter() noexcept {
    if (exiting || deferring()) return;
    retry_postponed(false);
    if (!fences_wanted_ || Clock::now() - wanted_since_.load() <= fence_delay) return;
    wanted_since_ = Clock::now();  // the next try
    try {
        embedder->fence_unasked([] { releases.fence_unasked(); }, latest_caller_);
    } catch (const std::exception& error) {
        report_stall(error);
    }
}

void ReleaseQueue::fence_unasked() noexcept {
    if (exiting || forked) return;
    try {
        // On an idle GPU it passes within microseconds.
        for (const Ref<Mark>& fence : take_fences()) fence->passes_soon();
        if (!deferring()) settle_finished(unset);
    } catch (const std::exception& error) {
        report_stall(error);
    }
}

}  // namespace interop
