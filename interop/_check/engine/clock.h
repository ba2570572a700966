// Vector clocks. Each stream has a lane, whose count rises with every piece of work.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace check {

// One piece of work.
struct Moment {
    uint32_t lane;
    uint64_t tick;
};

// A set of work that is closed under "happens before".
class Clock {
public:
    bool covers(Moment moment) const {
        return moment.lane < ticks_.size() && ticks_[moment.lane] >= moment.tick;
    }

    void add(Moment moment) {
        if (ticks_.size() <= moment.lane) ticks_.resize(moment.lane + 1);
        ticks_[moment.lane] = std::max(ticks_[moment.lane], moment.tick);
    }

    void join(const Clock& other) {
        if (ticks_.size() < other.ticks_.size()) ticks_.resize(other.ticks_.size());
        for (size_t lane = 0; lane < other.ticks_.size(); ++lane)
            ticks_[lane] = std::max(ticks_[lane], other.ticks_[lane]);
    }

private:
    std::vector<uint64_t> ticks_;
};

}  // namespace check
