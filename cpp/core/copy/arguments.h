// What the host tells the kernels of kernels.cu. NVRTC reads this too, so it includes nothing.
//
// One launch has fewer than 2^31 elements, within 2^31 bytes on each side, so all of its arithmetic
// is in 32 bits. Lists of axes have the innermost first.
#pragma once

#ifdef __CUDACC__
#define KERNEL_FUNCTION __device__ __forceinline__
#else
#define KERNEL_FUNCTION inline
#endif

namespace interop {
namespace kernel {

constexpr int threads = 256;
// Every axis has a length of 2 or more.
constexpr int max_axes = 31, max_tile_axes = 16, max_pattern = 256;

// The elements that each thread has in flight.
KERNEL_FUNCTION constexpr int direct_batch(int unit) { return unit > 4 ? 2 : unit > 1 ? 4 : 8; }
KERNEL_FUNCTION constexpr int fill_batch(int unit) { return unit > 4 ? 4 : 8; }

KERNEL_FUNCTION unsigned high_product(unsigned a, unsigned b) {
#ifdef __CUDACC__
    return __umulhi(a, b);
#else
    return 1ull * a * b >> 32;
#endif
}

// Divides a number below 2^31 with a multiplication.
struct Divisor {
    unsigned value, magic, shift;

    KERNEL_FUNCTION unsigned into(unsigned n) const {
        return (high_product(n, magic) + n) >> shift;
    }
};

// The same in fewer instructions, where both numbers are below 2^16.
struct SmallDivisor {
    unsigned value, magic;

    KERNEL_FUNCTION unsigned into(unsigned n) const { return high_product(n + 1, magic); }
};

// Two strides, in bytes: the target's and the source's, or global memory's and shared memory's.
struct Axis {
    Divisor length;
    int first, second;
};

template <int capacity>
struct Axes {
    int count;
    Axis axis[capacity];
};

// Element by element, in the target's order.
struct Direct {
    char* to;
    const char* from;
    unsigned elements;
    Axes<max_axes> axes;
};

// The same, with `pattern` as the source.
struct Fill {
    Direct walk;
    alignas(16) char pattern[max_pattern];
};

// Many small runs of bytes in one launch. Both ends of each are aligned to 16 bytes.
constexpr int max_runs = 160, run_batch = 4, run_block_bytes = threads * run_batch * 16;
struct Runs {
    struct Run {
        char* to;
        const char* from;
        unsigned bytes, first_block;
    };
    int count;
    Run run[max_runs];
};

// An axis that is cut into tiles. The last tile is moved back to end with the axis, so that all
// have one shape; what two tiles share is written twice.
struct GridAxis {
    Divisor tiles;
    unsigned size, last_start;
    int to, from;
};

// A block reads a box of the array into shared memory along the source's rows, and writes it out
// along the target's. Both go by whole aligned *words*, of 4 bytes or one element if that is more.
// A source row keeps its own layout in shared memory, and its place within a word.
struct Tiled {
    // Both aligned to a word. Offsets are from these.
    char* to;
    const char* from;
    // The first element's, and the bytes of the source that may be read.
    int to_start, from_start, from_low, from_high;
    // The words of a tile whose first source row starts in this range are all within those bytes.
    int safe_low, safe_high;
    // From a tile's first element to the start of its first source row.
    int row_offset;
    // In shared memory: the lowest element of the first target row, and from there its first.
    int shared_start, column_start;

    // Words for each row, and for the whole tile. Of a target row, only whole words count.
    SmallDivisor from_words, to_words;
    unsigned from_total, to_total, from_row_count, to_row_count;
    // A long target row is cut into pieces, which are the innermost of its row axes. The last is
    // moved back, as a tile is, by so many bytes.
    unsigned piece_length;
    int last_piece_to, last_piece_shared;
    // For each list of columns. It has room for a word that is not whole.
    SmallDivisor list_words;
    // Zero if every target row is whole words.
    unsigned edge_total;
    // Where the three tables, and a tile's flag, are in shared memory.
    unsigned from_table, to_table, column_table, flag;

    // Global and shared strides. `columns` lead along one piece.
    Axes<max_tile_axes> from_rows, to_rows, columns;
    int grid_count;
    GridAxis grid[max_axes];
};

}  // namespace kernel
}  // namespace interop
