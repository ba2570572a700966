// Changes of stage, and the places where a block rests between them.
#include <pthread.h>

#include <cstdio>
#include <cstdlib>

#include "core/release/queue.h"

namespace interop {
namespace {

constexpr bool is_rest(Stage stage) {
    return stage == Stage::postponed || stage == Stage::queued || stage == Stage::held ||
           stage == Stage::idle_postponed || stage == Stage::idle_queued;
}

}  // namespace

// Going on could free memory twice.
void ReleaseQueue::impossible(Stage from, Stage to) noexcept {
    std::fprintf(stderr, "interop: a block went from stage %d to stage %d. Please report this\n",
                 int(from), int(to));
    std::abort();
}

ReleaseQueue::ReleaseQueue() {
    pthread_atfork([] { release_queue.mutex_.lock(); }, [] { release_queue.mutex_.unlock(); },
                   [] {
                       release_queue.in_hand_.clear();  // those threads are not in the child
                       release_queue.mutex_.unlock();
                   });
}

void ReleaseQueue::give_ticket(Allocation& block) noexcept {
    if (block.ticket_) return;
    block.ticket_ = Succession::ticket ? Succession::ticket : ++tickets_;
    if (block.standing() == Standing::live) block.count_as(Standing::waiting);
}

// A block that has a ticket, or is about to get one, moves under the lock, so that drain() finds
// it either at rest or in hand.
void ReleaseQueue::move(Allocation& block, Stage to, const Lock&) noexcept {
    if (block.ticket_ && is_in_hand(block.stage_)) {
        if (auto entry = in_hand_.find(block.ticket_); entry != in_hand_.end())
            in_hand_.erase(entry);
    }
    move(block, to);
    if (is_rest(to)) give_ticket(block);
    if (block.ticket_ && is_in_hand(to)) in_hand_.insert(block.ticket_);
}

void ReleaseQueue::postpone(Allocation& block) noexcept {
    Lock lock(mutex_);
    move(block, block.stage_ == Stage::idle ? Stage::idle_postponed : Stage::postponed, lock);
    postponed_.push_back(&block);
    ++postponed_count_;
    if (block.context) call_helper();
}

void ReleaseQueue::release_later(Allocation& block) noexcept {
    move(block, Stage::postponed);
    give_ticket(block);
    ++postponed_count_;
    arrivals_.push(&block);
    call_helper();
}

void ReleaseQueue::admit_arrivals(const Lock&) {
    for (Task* task = arrivals_.take_oldest_first(); task; task = task->next_task)
        postponed_.push_back(static_cast<Allocation*>(task));
}

Allocation* ReleaseQueue::take_postponed() {
    Lock lock(mutex_);
    admit_arrivals(lock);
    if (postponed_.empty()) return nullptr;
    Allocation* block = postponed_.front();
    postponed_.pop_front();
    --postponed_count_;
    move(*block, block->stage_ == Stage::postponed ? Stage::released : Stage::idle, lock);
    return block;
}

void ReleaseQueue::queue(Allocation& block) noexcept {
    {
        Lock lock(mutex_);
        move(block, block.stage_ == Stage::idle ? Stage::idle_queued : Stage::queued, lock);
    }
    submit(&block);
}

// `extent` is the memory that holding the block keeps from its owner's pool.
void ReleaseQueue::hold(Allocation& block, Marks marks, size_t extent) {
    const bool counts = block.standing() != Standing::given_back;
    std::optional<HeldArray> array;
    if (counts && block.is_from_library && block.owner) {
        const void* witness = block.owner.witness();
        array = {witness ? witness : block.pointer, witness != nullptr,
                 block.owner.resource() != nullptr, extent, block.counts_at_wrap};
    }
    Ledger* const ledger = array ? &Ledger::of(*block.stream_) : nullptr;
    {
        Lock lock(mutex_);
        move(block, Stage::held, lock);
        const Key key = held_.add({&block, std::move(marks), counts ? block.bytes() : 0, array});
        if (ledger) ledger->add(key, *array);
    }
    attended_.store(true, std::memory_order_relaxed);
    call_helper();
}

Held ReleaseQueue::take_held(Key key, const Lock& lock) {
    Held held = held_.take(key);
    if (held.array) policy.note_returning(held, key);
    move(*held.block, Stage::released, lock);
    return held;
}

}  // namespace interop
