// One shape of tile, laid out in shared memory. arguments.h says what the kernel does with it.
#pragma once

#include "core/copy/tiling.h"

namespace interop {

// The GPU reads whole sectors, so a smaller gap costs nothing to read through.
constexpr int64_t sector = 32;

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
// The size of each of so many parts. Where a little more keeps them all aligned, it is that.
int64_t part_size(int64_t length, int64_t parts);

// Of a job's axes.
using Order = SmallVector<int, 8>;

class Box {
public:
    // `by_source` has the axes by rising stride in the source.
    Box(const Job& job, const Order& by_source, const Dims& sizes);

    int64_t shared_bytes() const { return flag() + 4; }
    Tiling finish() const;

private:
    const Axis& axis(int i) const { return job_.axes[i]; }
    int count() const { return job_.axes.size(); }
    int64_t per_word() const { return word_ / unit_; }
    int64_t from_table() const { return ceil_div(data_bytes_, 16) * 16; }
    int64_t to_table() const { return from_table() + 8 * from_row_count_; }
    int64_t column_table() const { return to_table() + 8 * to_row_count_; }
    int64_t flag() const;

    bool rows_are_aligned(int64_t start, int64_t Axis::* stride, uint32_t in_row) const;
    void choose_columns();
    void place_source();
    void describe_source(kernel::Tiled& out) const;
    void describe_target(kernel::Tiled& out) const;
    unsigned describe_grid(kernel::Tiled& out) const;

    const Job& job_;
    const Order& by_source_;
    const Dims sizes_;
    const int64_t unit_, word_;
    Dims strides_;  // in shared memory
    // The innermost axes, along which a target row runs. The last of them is cut into pieces.
    int columns_ = 0;
    int64_t pieces_, piece_steps_, piece_length_, to_row_count_, to_words_;
    bool has_edges_;
    uint32_t in_source_row_ = 0;
    int64_t row_offset_ = 0, from_row_count_ = 1, from_words_, data_bytes_;
};

}  // namespace interop
