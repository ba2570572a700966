// What the helper thread does for blocks that no call of the program's comes to move along.
#include "_core/base/helper.h"
#include "_core/cuda/fence.h"
#include "_core/release/queue.h"
#include "_core/resources/resource.h"

namespace interop {
namespace {

// The program's own next call is the safer place for a fence, so it gets this long to come.
constexpr std::chrono::milliseconds fence_delay(20);

}  // namespace

void ReleaseQueue::call_helper() noexcept {
    helper::watch([]() noexcept { return releases.attend(); });
}

void ReleaseQueue::let_linger(Resource& resource) {
    locked([&] { lingering_.push_back(&resource); });
    call_helper();
}

void ReleaseQueue::end_lingering() noexcept {
    if (forked || !may_run_tasks()) return;
    for (const Ref<Counted>& resource : locked([&] { return std::exchange(lingering_, {}); }))
        static_cast<Resource&>(*resource).return_lingering();
}

// Whether there is more to watch.
bool ReleaseQueue::attend_to_lingering() {
    bool any_is_idle = false;
    {
        Lock lock(mutex_);
        if (lingering_.empty()) return false;
        for (const Ref<Counted>& resource : lingering_)
            any_is_idle |= !static_cast<Resource&>(*resource).was_used();
    }
    if (any_is_idle && !deferring())
        embedder->enter([](void*) { releases.end_lingering(); }, nullptr);
    return true;
}

// Likewise.
bool ReleaseQueue::attend() noexcept {
    if (forked) return false;
    const bool lingers = attend_to_lingering();
    if (!held_.count() && !postponed_count_) return lingers;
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
