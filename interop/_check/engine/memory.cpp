#include "_check/engine/memory.h"

namespace check {
namespace {

constexpr size_t max_uses = 128, max_hand_overs = 8;

bool writes(const Use& use) { return use.effect >= Effect::writes; }

Range known_range(const Use& use) {
    return use.dense ? use.range : Range{use.range.begin, use.range.begin + 1};
}

// Whether any later race with `earlier` would be one with `later` too, which is ordered after it.
bool supersedes(const Use& later, const Use& earlier) {
    if (!later.range.covers(earlier.range) || (earlier.sure && !later.sure)) return false;
    if (earlier.block != later.block) return later.effect != Effect::reads;
    if (!known_range(later).covers(known_range(earlier))) return false;
    return writes(later) ||
           (earlier.moment.lane == later.moment.lane && earlier.effect == later.effect);
}

// Of a stream's uses by earlier owners, the latest are the ones that a new owner can race with. The
// rest would pile up in the bytes that rounding leaves untouched.
void keep_latest(std::vector<Use>& uses) {
    constexpr size_t for_each_stream = 6;
    if (uses.size() <= for_each_stream) return;
    std::sort(uses.begin(), uses.end(), [](const Use& left, const Use& right) {
        return std::tie(left.moment.lane, left.serial) < std::tie(right.moment.lane, right.serial);
    });
    size_t kept = 0;
    for (size_t index = 0; index < uses.size(); ++index) {
        const size_t newer = index + for_each_stream;
        if (newer >= uses.size() || uses[newer].moment.lane != uses[index].moment.lane)
            std::swap(uses[kept++], uses[index]);
    }
    uses.resize(kept);
}

// Padding is unlikely to point at a live block that has been given to this stream.
bool is_expected(const Use& use) {
    const Block& block = *use.block;
    const auto has_it = [&](const HandOver& each) { return each.range.has(use.range.begin); };
    const Key stream = use.stream_kind <= StreamKind::per_thread ? default_stream : use.stream;
    return block.live && (block.home == stream ||
                          std::any_of(block.hand_overs.begin(), block.hand_overs.end(), has_it));
}

}  // namespace

Memory::Pieces::iterator Memory::from(uintptr_t address) {
    auto& slot = slot_for(address);
    if (address && slot.first == address) return slot.second;
    const auto next = pieces_.upper_bound(address);
    if (next == pieces_.begin() || !std::prev(next)->second.range.has(address)) return next;
    const auto found = std::prev(next);
    if (found->first == address) slot = {address, found};
    return found;
}

Memory::Piece* Memory::piece_at(uintptr_t address) {
    const auto found = from(address);
    return found != pieces_.end() && found->second.range.has(address) ? &found->second : nullptr;
}

const Block* Memory::block_at(uintptr_t address) {
    const Piece* piece = piece_at(address);
    return piece ? piece->block.get() : nullptr;
}

size_t Memory::records() const {
    size_t count = pieces_.size();
    for (const auto& [_, piece] : pieces_) count += piece.uses.size();
    return count;
}

Memory::Pieces::iterator Memory::split(Pieces::iterator piece, uintptr_t address) {
    Piece& lower = piece->second;
    const auto made = pieces_.emplace_hint(std::next(piece), address, lower);
    Piece& upper = made->second;
    lower.range.end = upper.range.begin = address;
    for (Piece* half : {&lower, &upper}) {
        auto& uses = half->uses;
        const auto is_outside = [&](const Use& use) { return !use.range.overlaps(half->range); };
        uses.erase(std::remove_if(uses.begin(), uses.end(), is_outside), uses.end());
        for (Use& use : uses) use.range = use.range.within(half->range);
    }
    slot_for(address) = {address, made};
    return made;
}

std::pair<Memory::Pieces::iterator, Memory::Pieces::iterator> Memory::isolate(Range range) {
    auto first = from(range.begin);
    if (first != pieces_.end() && first->first < range.begin) first = split(first, range.begin);
    auto last = first;
    for (; last != pieces_.end() && last->first < range.end; ++last) {
        if (last->second.range.end > range.end) split(last, range.end);
    }
    return {first, last};
}

void Memory::erase(Pieces::iterator first, Pieces::iterator last) {
    for (; first != last; first = pieces_.erase(first)) {
        if (auto& slot = slot_for(first->first); slot.first == first->first) slot.first = 0;
    }
}

Memory::Piece& Memory::carve(Block&& block) {
    const Range range = block.range;
    auto [first, last] = isolate(range);
    if (first == last || first->first != range.begin)
        first = pieces_.emplace_hint(first, range.begin, Piece{});
    Piece& made = first->second;
    for (auto old = first; old != last; ++old) {
        Piece& piece = old->second;
        block.written_elsewhere |= piece.block && piece.block->written_elsewhere;
        if (old != first)
            std::move(piece.uses.begin(), piece.uses.end(), std::back_inserter(made.uses));
    }
    erase(std::next(first), last);
    const auto is_over = [&](const Use& use) { return order_.has_finished(use.moment); };
    made.uses.erase(std::remove_if(made.uses.begin(), made.uses.end(), is_over), made.uses.end());
    keep_latest(made.uses);
    made.range = range;
    made.block = std::make_shared<Block>(std::move(block));
    return made;
}

void Memory::allocate(Block block) {
    if (block.range.begin < block.range.end) carve(std::move(block));
}

bool Memory::adopt(Block block) {
    const Piece* around = piece_at(block.range.begin);
    if (!around || !around->block->maybe_divided || block.range.begin == block.range.end)
        return false;
    block.reused_unseen = true;
    block.uses = 2;  // neither its first use nor its second is still to come
    Piece& piece = carve(std::move(block));
    for (Use& use : piece.uses) {
        if (use.block->maybe_divided) use.block = piece.block;
    }
    return true;
}

void Memory::free(uintptr_t address, Name pool, Site site) {
    const Piece* piece = piece_at(address);
    if (!piece || piece->block->pool != pool) return;
    piece->block->live = false;
    piece->block->freed = site;
}

void Memory::forget(Range range) {
    const auto [first, last] = isolate(range);
    erase(first, last);
}

void Memory::hand_over(const HandOver& hand_over) {
    const Piece* piece = piece_at(hand_over.range.begin);
    if (!piece) return;
    auto& all = piece->block->hand_overs;
    // One line can reach us twice, through a protocol and then through interop.
    if (!all.empty() && all.back().site.file == hand_over.site.file &&
        all.back().site.line == hand_over.site.line && all.back().range.covers(hand_over.range))
        return void(all.back().serial = serial_);
    if (all.size() == max_hand_overs) all.erase(all.begin());
    all.emplace_back(hand_over).serial = serial_;
}

void Memory::run(const Work& work, const Order::Stream& stream, Site site, bool in_graph) {
    ++serial_;
    for (const Touch& each : work.touches) {
        const Range reach{each.range.begin, std::max(each.range.end, each.range.begin + 1)};
        for (auto at = from(reach.begin); at != pieces_.end() && at->first < reach.end; ++at) {
            Piece& piece = at->second;
            if (piece.block->reused_unseen && !piece.block->live && each.sure) {
                Block next{piece.range, piece.block->pool, site};
                next.maybe_divided = true;
                piece.block = std::make_shared<Block>(std::move(next));
            }
            Use use{each,     stream.latest, stream.key,  stream.kind, work.name, work.operation,
                    in_graph, site,          piece.block, false,       serial_};
            use.range = reach.within(piece.range);
            if (each.range.begin == each.range.end && !piece.block->maybe_divided)
                use.range.end = piece.range.end;
            touch(piece, std::move(use), stream.clock);
            if (piece.range.end >= reach.end) break;  // stepping on would be another miss
        }
    }
}

void Memory::touch(Piece& piece, Use use, const Clock& clock) {
    Block& block = *piece.block;
    use.sure = use.sure || is_expected(use);
    if (use.sure && use.effect != Effect::allocates) {
        use.is_first = !block.uses++ && !block.written_elsewhere;
        if (use.is_first && use.effect == Effect::unknown) use.effect = Effect::writes;
    }
    auto& uses = piece.uses;
    // One that has lost a race is dropped, or every later line would be blamed for it too.
    const auto is_done_with = [&](const Use& earlier) {
        if (order_.has_finished(earlier.moment)) return true;
        return clock.covers(earlier.moment) ? supersedes(use, earlier) : judge(earlier, use);
    };
    uses.erase(std::remove_if(uses.begin(), uses.end(), is_done_with), uses.end());
    while (uses.size() >= max_uses) {
        static const Name crowded =
            intern("some older uses of blocks that had over 128 of them queued at once");
        journal_.unseen(crowded);
        const auto is_ordered = [&](const Use& earlier) { return clock.covers(earlier.moment); };
        const auto oldest = std::find_if(uses.begin(), uses.end(), is_ordered);
        uses.erase(oldest == uses.end() ? uses.begin() : oldest);
    }
    uses.push_back(std::move(use));
}

bool Memory::judge(const Use& earlier, const Use& later) {
    if (!earlier.range.overlaps(later.range)) return false;
    const bool is_reuse = earlier.block != later.block;
    bool certain = earlier.sure && later.sure;
    if (!is_reuse) {
        if (earlier.effect == Effect::reads && later.effect == Effect::reads) return false;
        // What a block's second use reads can only have come from its first.
        const bool feeds =
            earlier.is_first && later.block->uses == 2 && later.effect == Effect::reads;
        const bool same_bytes = feeds || known_range(earlier).overlaps(known_range(later));
        certain = certain && same_bytes && (writes(earlier) || writes(later));
    }
    journal_.race(is_reuse ? Race::early_reuse : Race::unordered_access, certain, earlier, later);
    return certain;
}

}  // namespace check
