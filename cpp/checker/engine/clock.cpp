#include "checker/engine/clock.h"

#include <algorithm>

namespace check {

bool Clock::covers(Moment moment) const {
    if (moment.lane < width) return ticks_[moment.lane] >= moment.tick;
    const Branch& branch = branches_[moment.lane % width];
    return branch && branch->covers({moment.lane / width - 1, moment.tick});
}

void Clock::add(Moment moment) {
    if (moment.lane < width) {
        ticks_[moment.lane] = std::max(ticks_[moment.lane], moment.tick);
        return;
    }
    Branch& branch = branches_[moment.lane % width];
    if (branch.use_count() != 1) branch = std::make_shared<Clock>(branch ? *branch : Clock());
    branch->add({moment.lane / width - 1, moment.tick});
}

void Clock::join(const Clock& other) {
    for (uint32_t index = 0; index < width; ++index) {
        ticks_[index] = std::max(ticks_[index], other.ticks_[index]);
        if (other.branches_[index]) join(branches_[index], other.branches_[index]);
    }
}

// The result is one of the two wherever it can be, which lets later joins skip it.
void Clock::join(Branch& into, const Branch& other) {
    if (!into) into = other;
    if (into == other) return;
    Clock joined = *into;
    joined.join(*other);
    if (joined.is_same(*other)) {
        into = other;
    } else if (!joined.is_same(*into)) {
        into = std::make_shared<Clock>(std::move(joined));
    }
}

}  // namespace check
