// Two layouts of one shape, reduced to as few axes as can be.
#pragma once

#include <functional>

#include "core/block/layout.h"

namespace interop {

struct Axis {
    int64_t length, to, from;
};

// The driver takes about as long for a row as for this many bytes.
constexpr int64_t wide_row = 512;

// Rows of `run` bytes each, which start so far from the first elements.
struct Stretch {
    int64_t to_offset, from_offset, run;
    Axis rows;
};

// A run of contiguous bytes that repeats along `axes`.
struct Plan {
    Plan(const Layout& to, const Layout& from);

    Axis rows() const { return axes.empty() ? Axis{1, run, run} : axes[0]; }
    // Whether the driver's two-dimensional copy and memset can serve.
    bool is_pitched() const;
    // Whether they are also quick at it.
    bool is_few_rows() const { return is_pitched() && (run >= wide_row || rows().length <= 256); }
    int64_t bytes() const;
    // Whether the walk goes straight through the target, with no gaps.
    bool fills_target() const;
    // The part of the walk between two counts of bytes, in order.
    void for_each_stretch(int64_t begin, int64_t end,
                          const std::function<void(const Stretch&)>& visit) const;

    // The offsets lead from the first elements to where the walk starts.
    int64_t run, to_offset = 0, from_offset = 0;
    // By rising stride in the target, which is never negative.
    SmallVector<Axis, 6> axes;
};

// The same elements with no gaps between them, in the same order in memory.
Layout without_gaps(const Layout& layout);

// The same, but every element has a place of its own, and every stride is positive.
Layout in_same_order(const Layout& layout);

// Both on the host, and not overlapping.
void copy_on_host(char* to, const char* from, const Plan& plan);
void copy_rows_on_host(char* to, const char* from, int64_t run, Axis rows);

}  // namespace interop
