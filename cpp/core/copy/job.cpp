#include "core/copy/job.h"

#include <algorithm>
#include <cstdlib>

namespace interop {

kernel::Divisor divisor(int64_t value) {
    unsigned shift = 0;
    while (int64_t(1) << shift < value) ++shift;
    const uint64_t magic = (((uint64_t(1) << shift) - value) << 32) / value + 1;
    return {unsigned(value), unsigned(magic), shift};
}

Job::Job(char* target, const char* source, const Plan& plan)
    : to(target + plan.to_offset), from(source + plan.from_offset) {
    uint64_t bits =
        16 | plan.run | reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from);
    for (const Axis& axis : plan.axes) bits |= axis.to | axis.from;
    unit = bits & -bits;
    if (plan.run > unit) axes.push_back({plan.run / unit, unit, unit});
    for (const Axis& axis : plan.axes) axes.push_back(axis);
}

int64_t Job::elements() const {
    int64_t count = 1;
    for (const Axis& axis : axes) count *= axis.length;
    return count;
}

void Job::for_each_part(const std::function<void(const Job&)>& visit) const {
    // With room for a word past the end, and for a block's worth of indices.
    constexpr int64_t most = INT32_MAX - 65536;
    const auto reach = [](const Axis& axis) {
        return (axis.length - 1) * std::max(axis.to, std::abs(axis.from));
    };
    int64_t to_reach = 0, from_reach = 0;
    for (const Axis& axis : axes) {
        to_reach += (axis.length - 1) * axis.to;
        from_reach += (axis.length - 1) * std::abs(axis.from);
    }
    if (std::max({to_reach, from_reach, elements()}) <= most) return visit(*this);
    const size_t widest =
        std::max_element(axes.begin(), axes.end(),
                         [&](const Axis& a, const Axis& b) { return reach(a) < reach(b); }) -
        axes.begin();
    const Axis whole = axes[widest];
    // A round cut keeps the second part as well aligned as the first.
    const int64_t half = whole.length / 2, cut = half >= 512 ? half & -256 : half;
    for (const auto& [start, length] :
         {std::pair(int64_t(0), cut), std::pair(cut, whole.length - cut)}) {
        Job part = *this;
        part.to += start * whole.to;
        part.from += start * whole.from;
        part.axes[widest].length = length;
        if (length == 1) {
            std::rotate(part.axes.begin() + widest, part.axes.begin() + widest + 1,
                        part.axes.end());
            part.axes.pop_back();
        }
        part.for_each_part(visit);
    }
}

kernel::Direct Job::direct() const {
    kernel::Direct job{to, from, unsigned(elements()), {}};
    for (const Axis& axis : axes)
        job.axes.axis[job.axes.count++] = {divisor(axis.length), int(axis.to), int(axis.from)};
    return job;
}

}  // namespace interop
