// Which hand-over a race came through, and whether protecting that would end it.
#pragma once

#include "checker/engine/facts.h"

namespace check {

struct Blame {
    const HandOver* hand_over = nullptr;
    bool is_after_earlier_use = false;
    // The consumer's use was on a stream that the hand-over knew of.
    bool is_on_its_stream = true;
    // A protected hand-over would have waited for the earlier use.
    bool follows_earlier_use = true;
    // So it would if an earlier hand-over, through which that use was made, were protected too.
    bool follows_if_all_are_protected = true;
};

Blame blame(const Use& earlier, const Use& later);

}  // namespace check
