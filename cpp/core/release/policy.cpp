#include "core/release/policy.h"

#include "core/cuda/fence.h"
#include "core/cuda/waits.h"
#include "core/release/queue.h"

namespace interop {
namespace {

bool may_wait() {
    return !deferring() && !Exclusion::any(Exclusion::capture) && !exiting && !forked;
}

}  // namespace

bool MemoryPolicy::is_too_much(const Ledger& ledger) {
    if (ledger.dropped_bytes() < 2 * large) return false;
    // The margin is for batches that differ a little, and for small arrays beside large ones.
    const size_t batch = ledger.batches.size();
    return ledger.dropped_bytes() > batch + batch / 4;
}

bool MemoryPolicy::wait_briefly(const Marks& marks) {
    const Outcome outcome = wait_for_marks(marks, std::chrono::seconds(1));
    if (outcome == Outcome::timed_out)
        embedder->caution(
            "interop waited a second for work on the GPU, and goes on without it: the memory of "
            "arrays that were dropped is reused later, and up to configure(max_held_bytes=...) may "
            "pile up");
    return outcome == Outcome::passed;
}

bool MemoryPolicy::wait_briefly(Ledger& ledger, const Marks& marks) {
    if (!have_passed(release_queue.locked([&] { return ledger.given_up_on; })))
        return have_passed(marks);
    const auto give_up = [&] { release_queue.locked([&] { ledger.given_up_on = marks; }); };
    try {
        if (wait_briefly(marks)) return true;
    } catch (...) {  // the warning may be an error
        give_up();
        throw;
    }
    give_up();
    return false;
}

// False if there is no more to do.
bool MemoryPolicy::shed_oldest(Ledger& ledger, int device, Scope scope, bool& has_asked_pool) {
    std::unique_lock lock(release_queue.mutex_);
    if (!is_too_much(ledger)) return false;
    Ledger::Dropped oldest = ledger.oldest();
    const HeldArray array = oldest.held ? *oldest.held : HeldArray();
    const Ledger::Key key = oldest.held ? ledger.first_key(array.identity) : 0;
    if (key) oldest.marks = release_queue.held_.find(key)->marks;
    lock.unlock();

    if (!have_passed(oldest.marks)) {
        if (scope == Scope::ours && !array.is_ours) return false;
        if (!are_recorded(oldest.marks)) return false;
        if (array.is_witness && embedder->is_view_in_use(array.identity)) {
            lock.lock();
            ledger.exempt(array.identity);
            return true;
        }
        // A pool reuses memory at once on the stream that it came from, which it does not show.
        if (oldest.pool && !std::exchange(has_asked_pool, true)) {
            const size_t waiting = oldest.pool->bytes_waiting(device);
            lock.lock();
            ledger.limit_pooled(waiting);
            return true;
        }
        if (!wait_briefly(ledger, oldest.marks)) return false;
    }
    if (key) return release_queue.end_wait_on_host(key);
    lock.lock();
    ledger.remove_pooled(oldest.place);
    return true;
}

// An array that another thread is giving back no longer counts, but its pool does not have it yet.
// The wait is bounded, because that thread may want a lock that our caller holds.
void MemoryPolicy::wait_for_returning_array() {
    if (!returning_.load(std::memory_order_relaxed) || ReleaseQueue::Succession::ticket) return;
    const uint64_t ticket = returning_.exchange(0);
    const auto is_back = [&] {
        run_tasks();
        return release_queue.locked([&] { return !release_queue.in_hand_.count(ticket); });
    };
    wait_until(is_back, std::chrono::seconds(1));
}

void MemoryPolicy::make_room(const Stream& recorded, Scope scope) {
    if (!may_wait()) return;
    Ledger& ledger = *Ledger::find(recorded);
    const size_t dropped = release_queue.locked([&] {
        ledger.review();
        return ledger.dropped_bytes();
    });
    if (dropped >= large) release_queue.fences.take();
    bool has_asked_pool = false;
    while (shed_oldest(ledger, recorded.context.device, scope, has_asked_pool)) {
    }
}

ByteCounts MemoryPolicy::before_wrap(Stream& recorded, size_t bytes) {
    Ledger& ledger = Ledger::of(recorded);
    if (is_crowded(&ledger)) make_room(recorded, Scope::all);
    wait_for_returning_array();
    return ledger.batches.note_wrap(bytes);
}

void MemoryPolicy::note_pooled(const Pooled& array) noexcept {
    if (!may_wait()) return;
    Ledger& ledger = *array.ledger;
    try {
        if (!release_queue.locked([&] {
                return ledger.note_pooled(array.identity, array.bytes, array.counts_at_wrap);
            }))
            return;
        Marks marks;
        if (const NoNewCapture pass; pass) {
            for (const Ref<Stream>& stream : array.streams) {
                if (stream->context.alive() && !stream->capture())
                    marks.push_back(Mark::behind(*stream));
            }
        }
        release_queue.locked([&] { ledger.add_pooled(std::move(marks), *array.pool); });
        // With no second stream there is no overlap to lose, and the next allocation gains.
        bool has_asked_pool = true;  // it cannot have reused what waits for a fence
        while (array.is_serial && ReleaseQueue::is_called_on_this_thread() &&
               shed_oldest(ledger, array.streams[0]->context.device, Scope::all, has_asked_pool)) {
        }
    } catch (const std::exception& error) {
        release_queue.report_stall(error);
    }
}

bool MemoryPolicy::is_scarce(const Context& context, size_t bytes) {
    if (!is_huge(context, bytes) || !may_wait() || in_foreign_hook ||
        !ReleaseQueue::is_called_on_this_thread())
        return false;
    ContextScope scope(context);
    RelaxedCapture relaxed;
    size_t free, total;
    CU(cuMemGetInfo, &free, &total);
    return free < bytes;
}

void MemoryPolicy::note_returning(const Held& held, HeldBlocks::Key key) {
    if (held.array->bytes >= large) returning_ = held.block->ticket();
    Ledger::find(*held.block->stream())->remove(key, held.array->identity);
}

bool MemoryPolicy::is_over_budget() const {
    const size_t chosen = max_held_bytes;
    return release_queue.held_.bytes() > (chosen == unset ? first_device_bytes / 4 : chosen) ||
           release_queue.held_.count() > max_held_blocks;
}

void MemoryPolicy::keep_to_budget() {
    while (!deferring() && !exiting && !forked && is_over_budget()) {
        const size_t least_bytes = release_queue.held_.count() > max_held_blocks ? 0 : 1;
        const HeldBlocks::Key key =
            release_queue.oldest_recorded(release_queue.tickets(), least_bytes);
        if (!key || !(release_queue.end_wait_on_stream(key) || release_queue.end_wait_on_host(key)))
            break;
    }
}

}  // namespace interop
