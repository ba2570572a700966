#include "core/release/held.h"

#include <algorithm>

namespace interop {

bool Held::all_recorded() const {
    return std::none_of(marks.begin(), marks.end(),
                        [](const Ref<Mark>& mark) { return mark->state == Mark::unrecorded; });
}

HeldBlocks::Key HeldBlocks::add(Held held) {
    const Key key = ++latest_;
    ++count_;
    bytes_ += held.bytes;
    lanes_[held.marks.back()->lane].insert(key);
    by_age_.emplace_hint(by_age_.end(), key, std::move(held));
    return key;
}

const Held* HeldBlocks::find(Key key) const {
    const auto found = by_age_.find(key);
    return found == by_age_.end() ? nullptr : &found->second;
}

void HeldBlocks::leave_lane(Key key, const Held& held) {
    const auto lane = lanes_.find(held.marks[held.marks.size() - 1]->lane);
    lane->second.erase(key);
    if (lane->second.empty()) lanes_.erase(lane);
}

Held HeldBlocks::take(Key key) {
    Held held = std::move(by_age_.extract(key).mapped());
    leave_lane(key, held);
    --count_;
    bytes_ -= held.bytes;
    return held;
}

HeldBlocks::Key HeldBlocks::next_finished(size_t patience) {
    for (size_t busy = 0; busy < std::min(patience, lanes_.size());) {
        auto lane = lanes_.lower_bound(next_lane_);
        if (lane == lanes_.end()) lane = lanes_.begin();
        const Key key = *lane->second.begin();
        Held& first = by_age_.at(key);
        try {
            if (!first.marks.back()->passed()) {
                next_lane_ = lane->first + 1;
                ++busy;
                continue;
            }
        } catch (const std::exception& error) {
            first.failure = error.what();
            return key;
        }
        if (first.marks.size() == 1) return key;
        leave_lane(key, first);
        first.marks.pop_back();
        lanes_[first.marks.back()->lane].insert(key);
        busy = 0;
    }
    return 0;
}

}  // namespace interop
