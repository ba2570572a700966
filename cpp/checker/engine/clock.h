// Vector clocks. Each stream has a lane, whose count rises with every piece of work.
#pragma once

#include <array>
#include <cstdint>
#include <memory>

namespace check {

// One piece of work.
struct Moment {
    uint32_t lane;
    uint64_t tick;
};

// A set of work that is closed under "happens before". It is a tree whose branches are shared
// between copies, so a copy is cheap and a join costs only as much as the two clocks differ.
class Clock {
public:
    bool covers(Moment moment) const;
    void add(Moment moment);
    void join(const Clock& other);
    // Calls visit(moment) with the latest of each lane that has any.
    template <class Visit>
    void for_each(Visit visit, uint32_t first = 0, uint32_t step = 1) const {
        for (uint32_t index = 0; index < width; ++index) {
            if (ticks_[index]) visit(Moment{first + step * index, ticks_[index]});
            if (branches_[index])
                branches_[index]->for_each(visit, first + step * (width + index), step * width);
        }
    }

private:
    static constexpr uint32_t width = 8;
    using Branch = std::shared_ptr<Clock>;

    static void join(Branch& into, const Branch& other);
    bool is_same(const Clock& other) const {
        return ticks_ == other.ticks_ && branches_ == other.branches_;
    }

    // Lanes below `width` are here. Any other is lane / width - 1 of branch lane % width.
    std::array<uint64_t, width> ticks_{};
    std::array<Branch, width> branches_;
};

}  // namespace check
