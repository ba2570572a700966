// The release of a library's array. We hand the wait to its pool where that can take it, and put
// off the look at its stream while the program still has the array. All of this runs with the
// interpreter's lock.
#include "_core/cuda/fence.h"
#include "_core/release/queue.h"

namespace interop {
namespace {

// References that are dropped last, since the end of an array can wake, and so delete, its block.
struct Leftovers {
    ~Leftovers() {
        // Both are counted down first, so that a task is made only for the last reference of all.
        array.drop_if_shared();
        if (!array) memory.drop_if_shared();
        array.drop_soon();
        memory.drop_soon();
    }
    Foreign array, memory;
};

bool hand_back(const Owner& owner, Stream& stream) {
    // A pool may forget what it was told during a capture.
    return !Exclusion::any(Exclusion::capture) && owner.lender()->hand_back(owner, stream);
}

}  // namespace

bool ReleaseQueue::has_one_stream(const Allocation& block) {
    return ordering != Ordering::context &&
           std::all_of(block.users_.begin(), block.users_.end(),
                       [&](const User& user) { return user.stream.get() == block.stream_.get(); });
}

// The usual hand-over between two streams. If the consumer has finished, the block may fall
// dormant.
void ReleaseQueue::forget_finished_consumer(Allocation& block) {
    if (block.users_.size() != 1 || has_one_stream(block) || block.kept_for_capture_) return;
    const Stream& consumer = *block.users_[0].stream;
    if (!consumer.tied() || !consumer.context.alive()) return;
    if (const NoNewCapture pass; !pass || consumer.capture() || !consumer.is_idle()) return;
    if (block.is_listed_) block.history_->remove(block.users_[0]);
    block.users_.pop_back();
}

void ReleaseQueue::ask_lender(Allocation& block) noexcept {
    try {
        forget_finished_consumer(block);
        if (has_one_stream(block)) {
            const cuuint64_t capture = std::exchange(block.kept_for_capture_, 0);
            if (capture && block.stream_->context.alive() &&
                block.stream_->capture().id == capture) {
                block.watch_.drop_now();
                return move(block, Stage::idle), proceed(block);
            }
            if (fall_dormant(block)) return;
        }
        block.watch_.drop_now();
        const std::optional<Marks> marks = mark_users(block, true);
        if (!marks) return postpone(block);
        if (marks->empty()) return move(block, Stage::idle), proceed(block);
        hold_lightly(block, *marks);
    } catch (const std::exception& error) {
        block.watch_.drop_now();
        step_failed(block, error);
    }
}

// With as little of its memory as can be: none, if its pool will wait for every user.
void ReleaseQueue::hold_lightly(Allocation& block, const Marks& marks) {
    Owner& owner = block.owner;
    bool all = hand_back(owner, *block.stream_);
    if (all) owner.set_stream_ordered();
    for (const User& user : block.users_) all = all && hand_back(owner, *user.stream);
    const size_t extent = all ? 0 : owner.lender()->extent(owner);
    Leftovers leftovers;
    if (all) {
        leftovers.array = owner.take_array();
        leftovers.memory = owner.take_memory();
        block.count_as(Standing::given_back);
    } else if (extent) {
        // Now, so that the memory's references tell whether the program still has it.
        owner.take_array().drop_soon();
    }
    hold(block, marks, std::max(extent, block.bytes()));
}

ReleaseQueue::Dormant& ReleaseQueue::slot_for(const void* identity, const void* start) {
    const uint64_t mixed =
        reinterpret_cast<uintptr_t>(identity) ^ (reinterpret_cast<uintptr_t>(start) << 20);
    return dormant_[(mixed * 0x9E3779B97F4A7C15) >> 56];
}

bool ReleaseQueue::fall_dormant(Allocation& block) {
    Owner& owner = block.owner;
    if (block.published || !block.size) return false;
    const void* identity = owner.lender()->identity(owner);
    if (!block.watch_) {
        const Allocation* twin = find_dormant(identity, block.pointer, block.size);
        if (twin && twin->stream_.get() == block.stream_.get())
            return move(block, Stage::idle), proceed(block), true;
        block.handed_back_ = hand_back(owner, *block.stream_);
        block.watch_ = owner.lender()->watch(owner, block, block.handed_back_);
        if (!block.watch_) return false;
    }
    Leftovers leftovers{owner.take_array(), block.handed_back_ ? owner.take_memory() : Foreign()};
    if (block.ticket_) {
        Lock lock(mutex_);
        move(block, Stage::dormant, lock);
        block.ticket_ = 0;
    } else {
        move(block, Stage::dormant);
    }
    block.count_as(Standing::given_back);
    block.identity_ = identity;
    if (Allocation* evicted = std::exchange(slot_for(identity, block.pointer), &block))
        wake(*evicted, false);
    return true;
}

Allocation* ReleaseQueue::find_dormant(const void* identity, const void* start, size_t size) {
    Allocation* block = slot_for(identity, start);
    const bool matches =
        block && block->identity_ == identity && block->pointer == start && block->size == size;
    return matches ? block : nullptr;
}

Ref<Allocation> ReleaseQueue::revive(Owner& owner, const void* start, size_t size,
                                     const Stream& recorded) {
    const void* identity = owner.lender()->identity(owner);
    Allocation* block = find_dormant(identity, start, size);
    if (!block) return {};
    if (block->stream_.get() != &recorded) return wake(*block, false), Ref<Allocation>();
    slot_for(identity, start) = nullptr;
    move(*block, Stage::live);
    block->count_as(Standing::live);
    block->revive();
    const Leftovers leftovers{{}, std::exchange(block->owner, std::move(owner)).take_memory()};
    return Ref<Allocation>::adopt(block);
}

void ReleaseQueue::wake(Allocation& block, bool memory_is_gone) noexcept {
    if (block.stage_ != Stage::dormant) return;
    if (Dormant& slot = slot_for(block.identity_, block.pointer); slot == &block) slot = nullptr;
    block.watch_.drop_now();
    move(block, Stage::released);
    if (block.owner) block.count_as(Standing::live);
    if (memory_is_gone) move(block, Stage::idle);
    proceed(block);
}

bool ReleaseQueue::wake_overlapping(const Allocation& block, const Stream* consumer) {
    if (!embedder->entered()) return false;
    bool any = false;
    for (Allocation* const& dormant : dormant_) {
        if (!dormant || dormant->stream_.get() == consumer || !block.overlaps(*dormant)) continue;
        wake(*dormant, false);
        any = true;
    }
    return any;
}

// They hold no memory, so those whose stream is busy are no reason to wait.
void ReleaseQueue::wake_idle_dormant() {
    const Stream* busy = nullptr;
    for (Allocation* const& block : dormant_) {
        if (!block || block->stream_.get() == busy || deferring()) continue;
        const Stream& stream = *block->stream_;
        if (const NoNewCapture pass;
            stream.context.alive() && (!pass || stream.capture() || !stream.is_idle())) {
            busy = &stream;
            continue;
        }
        wake(*block, false);
    }
}

}  // namespace interop
