#include "checker/engine/blame.h"

#include <tuple>

namespace check {

// In an early reuse the consumer is the earlier use, and otherwise the later one. Of the hand-overs
// before the consumer's use, the latest is to blame.
Blame blame(const Use& earlier, const Use& later) {
    if (earlier.process) return {};
    const bool is_reuse = earlier.block != later.block;
    const auto rank = [&](const HandOver& each) {
        return std::tuple(!each.is_a_look, (each.serial < earlier.serial) == is_reuse, each.serial);
    };
    const HandOver* best = nullptr;
    bool was_shared = false, was_lent = false;
    for (const Use* use : {&earlier, &later}) {
        for (const HandOver& each : use->block->hand_overs) {
            if (!each.range.overlaps(use->range)) continue;
            was_shared |= !each.is_a_look && each.serial < earlier.serial;
            was_lent |= !each.producer && each.serial < earlier.serial;
            if (!best || rank(each) >= rank(*best)) best = &each;
        }
        if (best) break;
    }
    if (!best) return {};
    const auto& readers = best->readers;
    const Key consumer = (is_reuse ? earlier : later).handle();
    const bool follows = !best->written || was_lent || best->written->covers(earlier.moment);
    return {best, best->serial >= earlier.serial,
            readers.empty() || std::count(readers.begin(), readers.end(), consumer), follows,
            follows || was_shared};
}

}  // namespace check
