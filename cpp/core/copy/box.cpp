#include "core/copy/box.h"

#include <algorithm>
#include <cstdlib>

namespace interop {
namespace {

// A longer target row is cut into pieces, which share one table of columns.
constexpr int64_t longest_piece = 512;

template <int capacity>
void append(kernel::Axes<capacity>& axes, int64_t length, int64_t global, int64_t shared) {
    axes.axis[axes.count++] = {divisor(length), int(global), int(shared)};
}

kernel::SmallDivisor small_divisor(int64_t value) {
    return {unsigned(value), value ? unsigned(UINT32_MAX / value) : 0};
}

}  // namespace

int64_t part_size(int64_t length, int64_t parts) {
    const int64_t least = ceil_div(length, parts);
    for (int64_t round = 32; round > 1; round /= 2) {
        const int64_t size = ceil_div(least, round) * round;
        if (length % round == 0 && (size - least) * 25 <= least) return size;
    }
    return least;
}

Box::Box(const Job& job, const Order& by_source, const Dims& sizes)
    : job_(job),
      by_source_(by_source),
      sizes_(sizes),
      unit_(job.unit),
      word_(std::max(job.unit, 4)),
      strides_(sizes) {
    choose_columns();
    place_source();
}

int64_t Box::flag() const {
    const int64_t list_bytes = (to_words_ + 1) * (unit_ == 1 ? 8 : 4);
    return column_table() + list_bytes * (has_edges_ ? per_word() : 1);
}

// Whether every row of every tile starts with a word, if the first is at `start`.
bool Box::rows_are_aligned(int64_t start, int64_t Axis::* stride, uint32_t in_row) const {
    for (int i = 0; i < count(); ++i) {
        const int64_t step = axis(i).*stride, last = axis(i).length - sizes_[i];
        start |= in_row >> i & 1 ? (last ? step * sizes_[i] | step * last : 0) : step;
    }
    return start % word_ == 0;
}

// A target row runs along the innermost axes, for as long as they are contiguous.
void Box::choose_columns() {
    int64_t length = 1, inner = 1;
    while (columns_ < count() && axis(columns_).to == length * unit_ && sizes_[columns_] > 1 &&
           length <= longest_piece / 2) {
        inner = length;
        length *= sizes_[columns_++];
    }
    const int64_t last = length / inner;
    piece_steps_ = part_size(last, ceil_div(last, longest_piece / inner));
    pieces_ = ceil_div(last, piece_steps_);
    piece_length_ = piece_steps_ * inner;
    to_words_ = piece_length_ / per_word();
    to_row_count_ = pieces_;
    for (int i = columns_; i < count(); ++i) to_row_count_ *= sizes_[i];
    has_edges_ =
        length % per_word() || piece_length_ % per_word() ||
        !rows_are_aligned(reinterpret_cast<uintptr_t>(job_.to), &Axis::to, (1u << columns_) - 1);
}

void Box::place_source() {
    int64_t span = unit_;
    for (int i : by_source_) {
        if (sizes_[i] == 1) continue;
        const int64_t step = std::abs(axis(i).from);
        // A warp gathers along the columns, and a round stride would put it all in a few banks.
        if (step >= span + sector || (i < columns_ && step && step % (8 * unit_) == 0)) break;
        in_source_row_ |= 1u << i;
        strides_[i] = axis(i).from;
        span += (sizes_[i] - 1) * step;
        row_offset_ += (sizes_[i] - 1) * std::min<int64_t>(axis(i).from, 0);
    }
    const bool aligned = rows_are_aligned(reinterpret_cast<uintptr_t>(job_.from) + row_offset_,
                                          &Axis::from, in_source_row_);
    from_words_ = ceil_div(span + (aligned ? 0 : word_ - unit_), word_);
    data_bytes_ = from_words_ * word_;
    for (int i = 0; i < count(); ++i) {
        if (in_source_row_ >> i & 1 || sizes_[i] == 1) continue;
        // An odd number of words spreads a column over the banks, as any odd number of bytes
        // does.
        const int64_t within_word = axis(i).from & (word_ - 1),
                      words = ceil_div(data_bytes_, word_);
        strides_[i] = (within_word ? words : words | 1) * word_ + within_word;
        // A row can start later in its word than the tile's first does.
        data_bytes_ += (sizes_[i] - 1) * strides_[i] + (within_word ? word_ : 0);
        from_row_count_ *= sizes_[i];
    }
}

Tiling Box::finish() const {
    Tiling tiling{{}, 0, unsigned(shared_bytes())};
    kernel::Tiled& out = tiling.arguments;
    out.from_table = from_table();
    out.to_table = to_table();
    out.column_table = column_table();
    out.flag = flag();
    describe_source(out);
    describe_target(out);
    tiling.blocks = describe_grid(out);
    return tiling;
}

void Box::describe_source(kernel::Tiled& out) const {
    int64_t low = 0, high = unit_;
    for (const Axis& one : job_.axes) (one.from < 0 ? low : high) += (one.length - 1) * one.from;
    out.from_low = reinterpret_cast<uintptr_t>(job_.from + low) % word_;
    out.from_start = out.from_low - low;
    out.from_high = out.from_start + high;
    out.from = job_.from - out.from_start;
    out.row_offset = row_offset_;
    out.from_words = small_divisor(from_words_);
    out.from_total = (out.from_row_count = from_row_count_) * from_words_;
    out.safe_low = out.from_low ? word_ : 0;
    out.safe_high = out.from_high - from_words_ * word_;
    for (int i : by_source_) {
        if (sizes_[i] == 1 || in_source_row_ >> i & 1) continue;
        append(out.from_rows, sizes_[i], axis(i).from, strides_[i]);
        (axis(i).from < 0 ? out.safe_low : out.safe_high) -= (sizes_[i] - 1) * axis(i).from;
    }
}

void Box::describe_target(kernel::Tiled& out) const {
    out.to_start = reinterpret_cast<uintptr_t>(job_.to) % word_;
    out.to = job_.to - out.to_start;
    out.to_words = small_divisor(to_words_);
    out.list_words = small_divisor(to_words_ + 1);
    out.to_total = (out.to_row_count = to_row_count_) * to_words_;
    out.edge_total = has_edges_ ? 2 * per_word() * to_row_count_ : 0;
    out.piece_length = piece_length_;
    const int64_t step = pieces_ > 1 ? strides_[columns_ - 1] : 0;
    append(out.to_rows, pieces_, piece_length_ * unit_, piece_steps_ * step);
    if (pieces_ > 1) {
        const int64_t excess = pieces_ * piece_steps_ - sizes_[columns_ - 1];
        out.last_piece_to = excess * axis(columns_ - 1).to;
        out.last_piece_shared = excess * step;
    }
    for (int i = 0; i < count(); ++i) {
        const int64_t size = i == columns_ - 1 ? piece_steps_ : sizes_[i];
        if (size == 1) continue;
        append(i < columns_ ? out.columns : out.to_rows, size, axis(i).to, strides_[i]);
        if (i < columns_) out.column_start -= (size - 1) * std::min<int64_t>(strides_[i], 0);
    }
    out.shared_start = -row_offset_ - out.column_start;
}

// Tiles that share a sector, on either side, run close together in time. Returns their number.
unsigned Box::describe_grid(kernel::Tiled& out) const {
    unsigned blocks = 1;
    Order grid;
    for (int i = 0; i < count(); ++i) {
        if (sizes_[i] < axis(i).length) grid.push_back(i);
    }
    const auto in_source = std::find_if(by_source_.begin(), by_source_.end(), [&](int i) {
        return sizes_[i] < axis(i).length && axis(i).from;
    });
    if (in_source != by_source_.end() && *in_source != grid[0]) {
        int* place = std::find(grid.begin(), grid.end(), *in_source);
        std::rotate(grid.begin() + 1, place, place + 1);
    }
    for (int i : grid) {
        const int64_t tiles = ceil_div(axis(i).length, sizes_[i]);
        out.grid[out.grid_count++] = {divisor(tiles), unsigned(sizes_[i]),
                                      unsigned(axis(i).length - sizes_[i]), int(axis(i).to),
                                      int(axis(i).from)};
        blocks *= tiles;
    }
    return blocks;
}

}  // namespace interop
