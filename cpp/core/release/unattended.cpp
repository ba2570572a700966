// What the helper thread does for blocks that no call of the program's comes to move along.
#include "core/base/helper.h"
#include "core/cuda/fence.h"
#include "core/release/queue.h"
#include "core/block/resource.h"

namespace interop {

void ReleaseQueue::call_helper() noexcept {
    helper::watch([]() noexcept { return release_queue.attend(); });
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
        embedder->enter([](void*) { release_queue.end_lingering(); }, nullptr);
    return true;
}

// Likewise.
bool ReleaseQueue::attend() noexcept {
    if (forked) return false;
    const bool lingers = attend_to_lingering();
    try {
        if (large_frees.any()) large_frees.settle_finished();
    } catch (const std::exception& error) {
        report_stall(error);
    }
    if (!held_.count() && !postponed_count_) return lingers || large_frees.any();
    if (attended_.exchange(false) || deferring()) return true;
    // Asking after an event that is recorded touches no stream, so it is safe during any capture.
    settle_finished(every_stream);
    if (Exclusion::any(Exclusion::capture)) return true;
    if (postponed_count_)
        embedder->enter(
            [](void*) {
                if (!exiting && !deferring()) release_queue.retry_postponed(false);
            },
            nullptr);
    if (fences.claim_overdue())
        embedder->enter([](void*) { release_queue.ask_for_fence(); }, nullptr);
    return true;
}

void ReleaseQueue::ask_for_fence() noexcept {
    if (exiting || deferring()) return;
    try {
        embedder->fence_unasked([] { release_queue.fence_unasked(); }, latest_caller_);
    } catch (const std::exception& error) {
        report_stall(error);
    }
}

void ReleaseQueue::fence_unasked() noexcept {
    if (exiting || forked) return;
    try {
        // On an idle GPU it passes within microseconds.
        for (const Ref<Mark>& fence : fences.take()) fence->passes_soon();
        if (!deferring()) settle_finished(every_stream);
    } catch (const std::exception& error) {
        report_stall(error);
    }
}

}  // namespace interop
