#include "checker/engine/memory.h"

#include <utility>

#include "checker/engine/erase_if.h"

namespace check {
namespace {

constexpr size_t max_uses = 128, max_hand_overs = 8;

// Uses by earlier owners would pile up in the bytes that rounding leaves untouched. One goes if a
// later one on its stream has all its bytes. Past a limit, a stream's oldest are merged into one,
// which may have bytes that none of them had, and so is unsure.
void thin_out(std::vector<Use>& uses) {
    constexpr size_t few = 6, for_each_stream = 64;
    if (uses.size() <= few) return;
    std::sort(uses.begin(), uses.end(), [](const Use& left, const Use& right) {
        return std::tie(left.moment.lane, right.serial) < std::tie(right.moment.lane, left.serial);
    });
    auto first = uses.begin(), kept = first;  // this stream's are those between
    for (Use& use : uses) {
        if (first->moment.lane != use.moment.lane) first = kept;
        const auto stands_for_it = [&](const Use& later) {
            return later.range.covers(use.range) && later.sure >= use.sure;
        };
        if (std::any_of(first, kept, stands_for_it)) continue;
        if (size_t(kept - first) < for_each_stream) {
            std::swap(*kept++, use);
            continue;
        }
        Use& merged = kept[-1];
        merged.range = {std::min(merged.range.begin, use.range.begin),
                        std::max(merged.range.end, use.range.end)};
        merged.sure = false;
    }
    uses.erase(kept, uses.end());
}

// Padding is unlikely to point at a live block that has been given to this stream.
bool is_expected(const Use& use) {
    const Block& block = *use.block;
    const auto has_it = [&](const HandOver& each) { return each.range.has(use.range.begin); };
    return block.live && (block.home == use.handle() ||
                          std::any_of(block.hand_overs.begin(), block.hand_overs.end(), has_it));
}

void succeed(Block& old, Block& next) {
    if (old.host != Host::none) {
        next.host = old.host;
        next.host_pages = old.host_pages;
    }
    // Not every pool tells us of its frees.
    if (old.pool == next.pool && !old.maybe_divided) old.live = false;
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

Block* Memory::block_at(uintptr_t address) {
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
        erase_if(half->uses, [&](const Use& use) { return !use.range.overlaps(half->range); });
        for (Use& use : half->uses) use.range = use.range.within(half->range);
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
        if (piece.block) succeed(*piece.block, block);
        if (old != first)
            std::move(piece.uses.begin(), piece.uses.end(), std::back_inserter(made.uses));
    }
    erase(std::next(first), last);
    erase_if(made.uses, [&](const Use& use) { return order_.allows_reuse(use.moment); });
    thin_out(made.uses);
    made.range = range;
    made.block = std::make_shared<Block>(std::move(block));
    return made;
}

void Memory::allocate(Block block) {
    if (block.range.begin < block.range.end) carve(std::move(block));
}

void Memory::underlay(Block block) {
    const Range range = block.range;
    const auto owner = std::make_shared<Block>(std::move(block));
    std::vector<Range> gaps{range};
    for_each_block(range, [&](Range taken, const auto&) {
        gaps.back().end = taken.begin;
        gaps.push_back({taken.end, range.end});
    });
    for (const Range gap : gaps) {
        if (gap.begin < gap.end) pieces_.emplace(gap.begin, Piece{gap, owner, {}});
    }
}

bool Memory::adopt(Block block) {
    const Piece* around = piece_at(block.range.begin);
    if (!around || !around->block->maybe_divided || block.range.begin == block.range.end)
        return false;
    for (const HandOver& each : around->block->hand_overs) {
        if (each.range.overlaps(block.range)) block.hand_overs.push_back(each);
    }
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

void Memory::end_blocks(Range range, Site site) {
    for_each_block(range, [&](Range, const std::shared_ptr<Block>& block) {
        if (std::exchange(block->live, false)) block->freed = site;
    });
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
    if (!all.empty() && all.back().site.own == hand_over.site.own &&
        all.back().range.covers(hand_over.range)) {
        if (hand_over.producer) all.back() = hand_over;
        return void(all.back().serial = serial_);
    }
    if (all.size() == max_hand_overs) all.erase(all.begin());
    all.emplace_back(hand_over).serial = serial_;
}

void Memory::run(const Work& work, const Order::Stream& stream, Site site, bool in_graph) {
    ++serial_;
    const auto held = order_.is_held(stream.clock) ? order_.follow(stream) : nullptr;
    for (const Touch& each : work.touches) {
        if (each.is_workspace) continue;
        const Range reach = each.reach();
        for (auto at = from(reach.begin); at != pieces_.end() && at->first < reach.end; ++at) {
            Piece& piece = at->second;
            if (piece.block->reused_unseen && !piece.block->live && each.sure) {
                Block next{piece.range, piece.block->pool, site};
                next.maybe_divided = true;
                piece.block = std::make_shared<Block>(std::move(next));
            }
            Use use{each,           stream.latest, stream.key, stream.kind, work.name,
                    work.operation, in_graph,      site,       piece.block, false,
                    serial_,        work.call,     work.code,  held,        stream.is_jaxs};
            use.range = reach.within(piece.range);
            if (each.range.begin == each.range.end && !piece.block->maybe_divided)
                use.range.end = piece.range.end;
            if (work.maker == Maker::cufft && piece.block->is_for_fft && piece.block->live)
                static_cast<Touch&>(use) = {piece.range, Effect::writes, true};
            if (piece.block->host != Host::none && on_shared_use)
                on_shared_use(use, work.is_awaited, is_only_read(piece, use));
            touch(piece, std::move(use), stream.clock);
            if (piece.range.end >= reach.end) break;  // stepping on would be another miss
        }
    }
}

bool Memory::is_only_read(const Piece& piece, const Use& use) const {
    const auto may_write = [&](const Use& each) {
        return each.effect != Effect::reads && (!each.dense || each.range.overlaps(use.range)) &&
               !order_.has_finished(each.moment);
    };
    return !may_write(use) && std::none_of(piece.uses.begin(), piece.uses.end(), may_write);
}

void Memory::note_writer(Range range, const Clock& awaited) {
    Piece* piece = piece_at(range.begin);
    if (!piece) return;
    for (auto use = piece->uses.rbegin(); use != piece->uses.rend(); ++use) {
        if (use->range.begin != range.begin || !awaited.covers(use->moment)) continue;
        if (use->effect == Effect::unknown)
            static_cast<Touch&>(*use) = {range.within(piece->range), Effect::writes, true,
                                         use->sure};
        return;
    }
}

void Memory::touch(Piece& piece, Use use, const Clock& clock) {
    Block& block = *piece.block;
    use.sure = use.sure || is_expected(use);
    if (use.sure && use.effect != Effect::allocates) {
        use.is_first = !block.uses++ && block.host == Host::none;
        if (use.is_first && use.effect == Effect::unknown) use.effect = Effect::writes;
    }
    if (block.in_capture && !use.in_graph && use.effect == Effect::writes)
        block.writer = outside_graphs;
    if (on_use) on_use(use, clock);
    auto& uses = piece.uses;
    // One that has lost a race is dropped, or every later line would be blamed for it too.
    const auto is_done_with = [&](const Use& earlier) {
        if (order_.has_finished(earlier.moment)) return true;
        return clock.covers(earlier.moment) ? supersedes(use, earlier) : judge_.weigh(earlier, use);
    };
    erase_if(uses, is_done_with);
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

// All work that is queued later comes after the host's access, so there is nothing to remember.
bool Memory::touch_from_host(Range range, Effect effect, Site site) {
    bool is_race = false;
    for (auto at = from(range.begin); at != pieces_.end() && at->first < range.end; ++at) {
        Piece& piece = at->second;
        const Use use = use_by_host({range, effect, true}, site, piece.block);
        erase_if(piece.uses, [&](const Use& earlier) {
            if (order_.has_finished(earlier.moment)) return true;
            const bool is_known =
                earlier.dense || (earlier.effect != Effect::unknown && !earlier.shift &&
                                  range.has(earlier.range.begin));
            const bool is_lost = is_known && judge_.weigh(earlier, use);
            is_race |= is_lost;
            return is_lost;
        });
    }
    return is_race;
}

}  // namespace check
