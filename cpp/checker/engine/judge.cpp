#include "checker/engine/judge.h"

#include "checker/engine/erase_if.h"

namespace check {
namespace {

constexpr size_t max_kept_back = 1024;

bool writes(const Use& use) { return use.effect >= Effect::writes; }

// Whether `whole` touches all that `part` can reach, but for what a pool adds in rounding.
bool spans(const Use& whole, const Use& part) {
    Range reach = part.range;
    if (reach.end == reach.begin + 1 && part.block->maybe_divided)
        reach.end = part.block->range.end;
    reach.end -= (reach.end - reach.begin) / 16;
    return whole.dense && whole.range.covers(reach);
}

bool share_bytes(const Use& earlier, const Use& later) {
    const bool are_variants = earlier.name == later.name && earlier.code != later.code;
    if (are_variants && !earlier.dense && !later.dense) return false;
    if (!earlier.shift && !later.shift) return earlier.known().overlaps(later.known());
    if (earlier.shift == later.shift) return earlier.range.begin == later.range.begin;
    return spans(earlier, later) || spans(later, earlier);
}

// A pool that goes by handles, as CuPy's does, gives a destroyed stream's blocks to a new stream
// that gets its handle. CUDA promises no order between the two, but no delay has shown harm.
bool inherits_handle(const Use& earlier, const Use& later) {
    return earlier.stream == later.stream && !earlier.in_graph && !later.in_graph;
}

// XLA does not say what its kernels write, and it orders the streams within a program of its own.
bool is_within_xla(const Use& earlier, const Use& later) {
    const auto is_xlas = [](const Use& use) {
        return use.is_on_jaxs_stream && use.effect == Effect::unknown;
    };
    return (is_xlas(earlier) || is_xlas(later)) && earlier.site.stack == later.site.stack &&
           earlier.block->maybe_divided && !writes(earlier) && !writes(later);
}

bool comes_after(const Use& use, const Use& other) {
    return use.held && other.stream_kind != StreamKind::host && use.held->covers(other.moment);
}

}  // namespace

bool supersedes(const Use& later, const Use& earlier) {
    if (!later.range.covers(earlier.range) || (earlier.sure && !later.sure)) return false;
    if (earlier.block != later.block) return later.effect != Effect::reads;
    if (!later.known().covers(earlier.known()) && !earlier.shift) return false;
    return writes(later) ||
           (earlier.moment.lane == later.moment.lane && earlier.effect == later.effect);
}

bool Judge::weigh(const Use& earlier, const Use& later) {
    if (!earlier.range.overlaps(later.range)) return false;
    // A library shares out one call's operands and workspace among its streams as it sees fit.
    if (later.call && later.call == earlier.call) return false;
    const bool has_new_owner = earlier.block != later.block && !earlier.process;
    Race race = has_new_owner ? Race::early_reuse : Race::unordered_access;
    if (later.stream_kind == StreamKind::host) race = Race::host_access;
    bool certain = earlier.sure && later.sure;
    if (race == Race::early_reuse) {
        certain = certain && !inherits_handle(earlier, later);
    } else {
        if (earlier.effect == Effect::reads && later.effect == Effect::reads) return false;
        if (is_within_xla(earlier, later)) return false;
        // What a block's second use reads can only have come from its first.
        const bool feeds =
            earlier.is_first && later.block->uses == 2 && later.effect == Effect::reads;
        certain =
            certain && (feeds || share_bytes(earlier, later)) && (writes(earlier) || writes(later));
    }
    if (is_held(earlier) || is_held(later)) {
        if (kept_back_.size() == max_kept_back) give_up();
        kept_back_.push_back({race, certain, earlier, later});
        return false;
    }
    journal_.race(race, certain, earlier, later);
    return certain;
}

bool Judge::is_settled(const Case& each, bool saw_who) {
    const auto& [race, certain, earlier, later] = each;
    if (comes_after(earlier, later) || comes_after(later, earlier)) return true;
    if (is_held(earlier) || is_held(later)) return false;
    journal_.race(race, certain && saw_who, earlier, later);
    return true;
}

void Judge::reconsider(bool saw_who) {
    erase_if(kept_back_, [&](const Case& each) { return is_settled(each, saw_who); });
}

void Judge::give_up() {
    for (const Case& each : kept_back_) journal_.race(each.race, false, each.earlier, each.later);
    kept_back_.clear();
}

}  // namespace check
