// What moves waiting blocks along: polls, the budget and drain().
#include "core/cuda/fence.h"
#include "core/cuda/waits.h"
#include "core/release/queue.h"

namespace interop {

void ReleaseQueue::report_stall(const std::exception& error) noexcept {
    if (!embedder->keep_interrupt())
        report_failure(text("released memory stays held for now: ", error.what()));
}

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

bool ReleaseQueue::settle_soon() {
    if (!held_.count() || deferring() || exiting || forked) return false;
    fences.take();
    const Marks latest = locked([&] {
        const Held* held = held_.find(held_.latest());
        return held ? held->marks : Marks();
    });
    for (const Ref<Mark>& mark : latest) mark->passes_soon();
    settle_finished(every_stream);
    return true;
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

// The block stays held meanwhile, so that another thread's drain() waits for it too. False if the
// user interrupted the wait.
bool ReleaseQueue::end_wait_on_host(Key key) {
    Marks marks;
    {
        Lock lock(mutex_);
        if (const Held* found = held_.find(key)) marks = found->marks;
    }
    if (wait_for_marks(marks) != Outcome::passed) return false;
    std::optional<Held> held;
    {
        Lock lock(mutex_);
        if (!held_.find(key)) return true;
        held = take_held(key, lock);
    }
    if (!are_recorded(marks)) held->failure = "its context fence failed";
    settle(*held);
    return true;
}

void ReleaseQueue::advance(bool thorough) {
    run_tasks();
    if (deferring() || exiting) return;
    attended_.store(true, std::memory_order_relaxed);
    retry_postponed(thorough);
    if (!forked && held_.count()) {
        if (thorough || policy.is_over_budget() || fences.are_due()) fences.take();
        settle_finished(thorough ? every_stream : 2);
    }
    if (!thorough) return;
    end_lingering();
    if (!forked && large_frees.any()) large_frees.settle_finished();
}

void ReleaseQueue::advance_within_budget(bool thorough) noexcept {
    try {
        advance(thorough);
        policy.keep_to_budget();
    } catch (const std::exception& error) {
        report_stall(error);
    }
    run_tasks();
}

ReleaseQueue::Key ReleaseQueue::oldest_recorded(uint64_t last_ticket, size_t least_bytes) {
    Lock lock(mutex_);
    return held_.oldest([&](Key, const Held& held) {
        return held.block->ticket_ <= last_ticket && held.bytes >= least_bytes &&
               held.all_recorded();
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
    if (wait_until(done, std::chrono::seconds(5))) return true;
    report_failure(
        "drain() waited five seconds for memory that another thread is giving back, and returns "
        "without it. That thread may be in a finalizer or a deallocate() that waits for this one");
    return false;
}

void ReleaseQueue::drain() {
    const uint64_t last_ticket = tickets_;
    for (bool again = true; again;) {
        const Key seen = locked([&] { return held_.latest(); });
        advance(true);
        if (deferring() || exiting || forked) break;
        // Giving blocks back can release others, which may need a retry or a fence of their own.
        retry_postponed(true);
        fences.take();
        again = false;
        while (const Key key = oldest_recorded(last_ticket)) {
            if (!end_wait_on_host(key)) return run_tasks();
            again = true;
        }
        again |= wait_for_other_threads(last_ticket);
        Lock lock(mutex_);
        again |= held_.oldest([&](Key key, const Held& held) {
            return key > seen && held.block->ticket_ <= last_ticket;
        }) != 0;
    }
    run_tasks();
}

bool ReleaseQueue::catch_up(bool collect_garbage) {
    if (!in_foreign_hook || exiting) return false;
    if (Lock lock(mutex_); in_hand_.empty() && !collect_garbage) return false;
    try {
        const auto work = [collect_garbage] {
            if (collect_garbage) embedder->collect_garbage();
            run_tasks();
        };
        // Not for long: an owner may want a lock that the hook's caller holds.
        run_in_interpreter(work, std::chrono::seconds(2));
        return true;
    } catch (const std::exception&) {
        embedder->keep_interrupt();
        return false;
    }
}

}  // namespace interop
