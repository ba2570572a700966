#include "core/copy/plan.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

namespace interop {
namespace {

// With a constant size, the compiler needs no call for each element.
template <size_t size>
void copy_along(Axis axis, char* to, const char* from, size_t run) {
    for (int64_t i = 0; i < axis.length; ++i)
        std::memcpy(to + i * axis.to, from + i * axis.from, size ? size : run);
}

void copy_runs(const Plan& plan, size_t depth, char* to, const char* from) {
    const Axis axis = depth ? plan.axes[depth - 1] : plan.rows();
    if (depth > 1) {
        for (int64_t i = 0; i < axis.length; ++i)
            copy_runs(plan, depth - 1, to + i * axis.to, from + i * axis.from);
        return;
    }
    copy_rows_on_host(to, from, plan.run, axis);
}

SmallVector<size_t, 6> by_rising_stride(const Layout& layout) {
    SmallVector<size_t, 6> order;
    for (size_t i = layout.shape.size(); i--;) order.push_back(i);
    std::stable_sort(order.begin(), order.end(), [&](size_t a, size_t b) {
        return std::abs(layout.strides[a]) < std::abs(layout.strides[b]);
    });
    return order;
}

}  // namespace

Plan::Plan(const Layout& to, const Layout& from) : run(to.dtype->itemsize) {
    SmallVector<Axis, 6> all;
    for (size_t i = 0; i < to.shape.size(); ++i) {
        Axis axis{to.shape[i], to.strides[i], from.strides[i]};
        if (axis.length == 1) continue;
        // Every element along it goes to one place, where the last stays.
        if (!axis.to) {
            from_offset += (axis.length - 1) * axis.from;
            continue;
        }
        if (axis.to < 0) {  // walk both backwards
            to_offset += (axis.length - 1) * axis.to;
            from_offset += (axis.length - 1) * axis.from;
            axis = {axis.length, -axis.to, -axis.from};
        }
        all.push_back(axis);
    }
    std::sort(all.begin(), all.end(), [](const Axis& a, const Axis& b) { return a.to < b.to; });
    for (const Axis& axis : all) {
        if (axes.empty() && axis.to == run && axis.from == run) {
            run *= axis.length;
        } else if (!axes.empty() && axis.to == axes.back().to * axes.back().length &&
                   axis.from == axes.back().from * axes.back().length) {
            axes.back().length *= axis.length;
        } else {
            axes.push_back(axis);
        }
    }
}

bool Plan::is_pitched() const {
    const auto fits = [&](int64_t pitch) { return pitch >= run && pitch <= INT32_MAX; };
    return axes.empty() || (axes.size() == 1 && fits(axes[0].to) && fits(axes[0].from));
}

int64_t Plan::bytes() const {
    int64_t bytes = run;
    for (const Axis& axis : axes) bytes *= axis.length;
    return bytes;
}

bool Plan::fills_target() const {
    int64_t step = run;
    for (const Axis& axis : axes) {
        if (axis.to != step) return false;
        step *= axis.length;
    }
    return true;
}

void Plan::for_each_stretch(int64_t begin, int64_t end,
                            const std::function<void(const Stretch&)>& visit) const {
    while (begin < end) {
        const int64_t within = begin % run;
        Stretch part{to_offset + within, from_offset + within, run, rows()};
        int64_t index = begin / run;
        part.rows.length = std::min(rows().length - index % rows().length, (end - begin) / run);
        if (within || !part.rows.length) {
            part.run = std::min(run - within, end - begin);
            part.rows.length = 1;
        }
        for (const Axis& axis : axes) {
            part.to_offset += index % axis.length * axis.to;
            part.from_offset += index % axis.length * axis.from;
            index /= axis.length;
        }
        visit(part);
        begin += part.rows.length * part.run;
    }
}

Layout without_gaps(const Layout& layout) {
    Dims strides = layout.strides;
    int64_t step = layout.dtype->itemsize;
    for (size_t axis : by_rising_stride(layout)) {
        if (!strides[axis]) continue;
        strides[axis] = strides[axis] < 0 ? -step : step;
        step *= layout.shape[axis];
    }
    return Layout::strided(*layout.dtype, layout.shape, std::move(strides));
}

Layout in_same_order(const Layout& layout) {
    Dims strides = layout.strides;
    int64_t step = layout.dtype->itemsize;
    for (size_t axis : by_rising_stride(layout)) {
        strides[axis] = step;
        step *= layout.shape[axis];
    }
    return Layout::strided(*layout.dtype, layout.shape, std::move(strides));
}

void copy_rows_on_host(char* to, const char* from, int64_t run, Axis rows) {
    const auto along = run == 1    ? copy_along<1>
                       : run == 2  ? copy_along<2>
                       : run == 4  ? copy_along<4>
                       : run == 8  ? copy_along<8>
                       : run == 16 ? copy_along<16>
                                   : copy_along<0>;
    along(rows, to, from, run);
}

void copy_on_host(char* to, const char* from, const Plan& plan) {
    copy_runs(plan, plan.axes.size(), to + plan.to_offset, from + plan.from_offset);
}

}  // namespace interop
