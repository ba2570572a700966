#include "core/copy/tiling.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "core/copy/box.h"

namespace interop {
namespace {

// A smaller copy is over before its tiles have been planned.
constexpr int64_t least_bytes = 128 << 10;
// For a tile and its tables. Several blocks must fit on a multiprocessor, so that some load while
// others store.
constexpr int64_t shared_budget = 19 << 10;

// About `wanted`, but such that the last tile repeats little of the one before.
int64_t tile_size(int64_t length, int64_t wanted) {
    const int64_t tiles = ceil_div(length, wanted);
    return wanted <= length && (tiles * wanted - length) * 50 <= length ? wanted
                                                                        : part_size(length, tiles);
}

// The first axis in this order that the tile does not span, or -1, and the elements up to there.
std::pair<int, int64_t> frontier(const Job& job, const Order& order, const Dims& sizes) {
    int64_t run = 1;
    for (int i : order) {
        run *= sizes[i];
        if (sizes[i] < job.axes[i].length) return {i, run};
    }
    return {-1, run};
}

bool direct_does_as_well(const Job& job, const Order& by_source) {
    const Axis& inner = job.axes[0];
    const Axis& source_inner = job.axes[by_source[0]];
    // Each element is in a sector of its own, and far from the next, whatever the order.
    if (std::abs(source_inner.from) >= std::max<int64_t>(sector, 5 * job.unit)) return true;
    // Both run the same way, in elements large enough to pay for their own arithmetic.
    if (job.unit >= 4 && std::is_sorted(by_source.begin(), by_source.end())) return true;
    const int64_t step = std::max<int64_t>(std::abs(inner.from), job.unit);
    return &inner == &source_inner && inner.length * step >= 128 && step >= 4;
}

// How many times longer a tile's target rows should be than its source rows. Writing a part of a
// sector is slow, and a row that is not aligned does so at both ends.
int64_t preference_for_target(const Job& job) {
    uintptr_t bits = reinterpret_cast<uintptr_t>(job.to) | job.axes[0].length * job.unit;
    for (size_t i = 1; i < job.axes.size(); ++i) bits |= job.axes[i].to;
    return bits % sector == 0 ? 1 : job.unit < 4 ? 8 : 2;
}

}  // namespace

std::optional<Tiling> plan_tiles(const Job& job) {
    if (job.elements() * job.unit < least_bytes || job.axes[0].to != job.unit) return {};
    Order by_target, by_source;
    Dims sizes, wanted;
    for (int i = 0; i < int(job.axes.size()); ++i) by_target.push_back(i), sizes.push_back(1);
    wanted = sizes;
    by_source = by_target;
    std::stable_sort(by_source.begin(), by_source.end(), [&](int a, int b) {
        return std::abs(job.axes[a].from) < std::abs(job.axes[b].from);
    });
    if (direct_does_as_well(job, by_source)) return {};

    const auto grow = [&](int i, int halves) {
        if (i < 0) return false;
        Dims larger = sizes;
        int64_t next = wanted[i];
        while (larger[i] == sizes[i])
            larger[i] = tile_size(job.axes[i].length, next = ceil_div(next * halves, 2));
        const int64_t elements =
            std::accumulate(larger.begin(), larger.end(), int64_t(1), std::multiplies<>());
        if (elements * job.unit > shared_budget ||
            Box(job, by_source, larger).shared_bytes() > shared_budget)
            return false;
        sizes = larger;
        wanted[i] = next;
        return true;
    };
    // The side whose rows are too short doubles, until neither can. Then it grows by half.
    const int64_t preference = preference_for_target(job);
    for (const int halves : {4, 3}) {
        for (bool grew = true; grew;) {
            auto [first, to_run] = frontier(job, by_target, sizes);
            auto [second, from_run] = frontier(job, by_source, sizes);
            if (to_run > from_run * preference) std::swap(first, second);
            grew = grow(first, halves) || grow(second, halves);
        }
    }
    return Box(job, by_source, sizes).finish();
}

}  // namespace interop
