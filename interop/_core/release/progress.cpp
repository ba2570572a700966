// What moves waiting blocks along: polls, the budget and drain().
#include "_core/cuda/fence.h"
#include "_core/release/queue.h"

namespace interop {

// Unless `all`, stops at the first block that has to be postponed again.
void ReleaseQueue::retry_postponed(bool all) {
    for (size_t left = postponed_count_; left; --left) {
        const size_t before = postponed_count_;
        Allocation* block = take_postponed();
        if (!block) return;
        proceed(*block);
        if (!all && postponed_count_ >= before) return;
    }
}

// Takes no more than are held now, however fast other threads add to them.
void ReleaseQueue::settle_finished(size_t patience) {
    for (size_t left = held_.count(); left; --left) {
        std::optional<Held> held;
        {
            Lock lock(mutex_);
            const Key key = held_.next_finished(patience);
            if (!key) return;
            held = take_held(key, lock);
        }
        settle(*held);
    }
}

bool ReleaseQueue::over_budget() const {
    const size_t chosen = max_held_bytes;
    return held_.bytes() > (chosen == unset ? first_device_bytes / 4 : chosen) ||
           held_.count() > max_held_blocks;
}

// Gives a held block back at once, behind a wait on its recorded stream. False if its owner does
// not take it so.
bool ReleaseQueue::end_wait_on_stream(Key key) {
    std::optional<Held> held;
    {
        const NoNewCapture pass;
        Lock lock(mutex_);
        const Held* found = held_.find(key);
        if (!found) return true;
        const Stream& stream = *found->block->stream_;
        if (!found->block->owner.stream_ordered() || !found->all_recorded()) return false;
        if (!pass || !stream.context.alive() || stream.capture()) return false;
        for (const Ref<Mark>& mark : found->marks) {
            if (!mark->passed()) stream.wait(mark->event);
        }
        held = take_held(key, lock);
    }
    settle(*held);
    return true;
}

// The block stays held meanwhile, so that another thread's drain() waits for it too.
void ReleaseQueue::end_wait_on_host(Key key) {
    Marks marks;
    {
        Lock lock(mutex_);
        if (const Held* found = held_.find(key)) marks = found->marks;
    }
    std::string failure;
    for (const Ref<Mark>& mark : marks) {
        if (mark->state == Mark::failed) {
            failure = "its context fence failed";
        } else if (!mark->passed()) {
            mark->event.wait_on_host();
        }
    }
    std::optional<Held> held;
    {
        Lock lock(mutex_);
        if (!held_.find(key)) return;
        held = take_held(key, lock);
    }
    held->failure = failure;
    settle(*held);
}

void ReleaseQueue::advance(bool thorough) {
    run_tasks();
    if (deferring() || exiting) return;
    retry_postponed(thorough);
    if (forked || !held_.count()) return;
    if (thorough || over_budget() || fence_is_due()) take_fences();
    settle_finished(thorough ? unset : 2);
}

void ReleaseQueue::advance_within_budget(bool thorough) noexcept {
    try {
        advance(thorough);
        while (!deferring() && !exiting && !forked && over_budget()) {
            const Key key = oldest_recorded(tickets_);
            if (!key) break;
            if (!end_wait_on_stream(key)) end_wait_on_host(key);
        }
    } catch (const std::exception& error) {
        report_failure(text("released memory stays held for now: ", error.what()));
    }
    run_tasks();
}

ReleaseQueue::Key ReleaseQueue::oldest_recorded(uint64_t last_ticket) {
    Lock lock(mutex_);
    return held_.oldest([&](const Held& held) {
        return held.block->ticket_ <= last_ticket && held.all_recorded();
    });
}

// Whether it had to. Bounded, because the other thread may want a lock that our caller holds.
bool ReleaseQueue::wait_for_other_threads(uint64_t last_ticket) {
    const auto done = [&] {
        run_tasks();
        Lock lock(mutex_);
        return in_hand_.empty() || *in_hand_.begin() > last_ticket;
    };
    // This thread may itself have a block in hand, or be the one that has to run its task.
    if (!may_run_tasks() || Succession::ticket || done()) return false;
    return wait_until(done, std::chrono::seconds(5));
}

void ReleaseQueue::drain() {
    const uint64_t last_ticket = tickets_;
    for (bool progress = true; progress;) {
        progress = wait_for_other_threads(last_ticket);
        advance(true);
        if (deferring() || exiting || forked) break;
        // Giving blocks back can release others, which may need a retry or a fence of their own.
        retry_postponed(true);
        take_fences();
        while (const Key key = oldest_recorded(last_ticket)) {
            end_wait_on_host(key);
            progress = true;
        }
        progress |= wait_for_other_threads(last_ticket);
    }
    run_tasks();
}

}  // namespace interop
