#include "_core/release/dormancy.h"

#include "_core/release/hand_back.h"
#include "_core/release/queue.h"

namespace interop {
namespace {

size_t place_for(const void* identity, const void* start) {
    const uint64_t mixed =
        reinterpret_cast<uintptr_t>(identity) ^ (reinterpret_cast<uintptr_t>(start) << 20);
    return (mixed * 0x9E3779B97F4A7C15) >> 56;
}

}  // namespace

bool Dormancy::Slot::stands_for(const Allocation& other, const void* array) const {
    return block && identity == array && block->pointer == other.pointer &&
           block->size == other.size && block->stream_.get() == other.stream_.get();
}

Allocation& Dormancy::Slot::vacate() noexcept {
    Allocation& woken = *std::exchange(block, nullptr);
    watch.drop_now();
    pooled.reset();
    releases.move(woken, Stage::released);
    if (woken.owner) woken.count_as(Standing::live);
    return woken;
}

void Dormancy::Slot::wake() noexcept { releases.proceed(vacate()); }

void Dormancy::Slot::object_ended(const void* fired) noexcept {
    if (fired != watch.get()) return;
    if (!block->owner.pool()->frees_at_its_end()) return wake();
    const std::optional<Pooled> ended = std::move(pooled);
    releases.give_back(vacate());
    if (ended) releases.policy.note_pooled(*ended);
}

bool Dormancy::take(Allocation& block) {
    if (block.has_name || !block.size) return false;
    Owner& owner = block.owner;
    const ArrayPool& pool = *owner.pool();
    const void* identity = pool.identity(owner);
    HandBack hand_back(block);
    const bool handed_back = hand_back.add(*block.stream_);
    Slot& slot = slots_[place_for(identity, block.pointer)];
    if (slot.stands_for(block, identity) && (handed_back || slot.block->owner.memory())) {
        releases.give_back(block);
        return true;
    }
    // Unless the pool waits, we keep the memory, and the array must be able to end without it.
    if (!handed_back && (pool.frees_at_its_end() || !pool.extent(owner))) return false;
    if (!pool.frees_at_its_end() && embedder->references(identity) == 1) return false;
    std::optional<Pooled> pooled;
    if (hand_back.is_pooled()) pooled = hand_back.pooled();
    Foreign watch = pool.watch(owner, slot);
    const Leftovers leftovers{owner.take_array(), handed_back ? owner.take_memory() : Foreign()};
    Allocation* const evicted = slot.block ? &slot.vacate() : nullptr;
    releases.lay_dormant(block);
    block.count_as(Standing::given_back);
    slot.block = &block;
    slot.identity = identity;
    slot.watch = std::move(watch);
    slot.pooled = std::move(pooled);
    if (evicted) releases.proceed(*evicted);
    return true;
}

bool Dormancy::wake_overlapping(const Allocation& block, const Stream* consumer) {
    if (!embedder->entered()) return false;
    const Interval range = History::range_of(block.pointer, block.bytes());
    bool any = false;
    for (Slot& slot : slots_) {
        if (!slot.block || slot.block->stream_.get() == consumer) continue;
        if (!slot.block->history_->overlaps(range)) continue;
        slot.wake();
        any = true;
    }
    return any;
}

void Dormancy::wake_idle() {
    const Stream* busy = nullptr;
    for (Slot& slot : slots_) {
        if (!slot.block || slot.block->stream_.get() == busy || deferring()) continue;
        const Stream& stream = *slot.block->stream_;
        if (const NoNewCapture pass;
            stream.context.alive() && (!pass || stream.capture() || !stream.is_idle())) {
            busy = &stream;
            continue;
        }
        slot.wake();
    }
}

}  // namespace interop
