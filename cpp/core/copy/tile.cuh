// Copies that go through a tile in shared memory, in three phases: make_tables, load and store.
#pragma once

#include "elements.cuh"

namespace interop {
namespace kernel {

// The threads of a block count through the words of all rows together. A row's entry has the words
// of the rows before it taken off, so that adding a word's count to it gives the word's place.
template <int size>
struct Tile {
    static constexpr int word = size < 4 ? 4 : size, per_word = word / size;
    static constexpr int shift = word == 4 ? 2 : word == 8 ? 3 : 4, batch = word == 8 ? 12 : 8;
    // For each multiprocessor. Small elements need many threads, and large ones many registers.
    static constexpr int blocks = size < 4 ? 8 : size == 4 ? 6 : 4;
    using Unit = typename UnitOf<size>::Type;
    using Word = typename UnitOf<word>::Type;

    // In words, as is a TargetRow's `global`.
    struct alignas(8) SourceRow {
        int global, shared;
    };
    struct alignas(8) TargetRow {
        int global;
        // The lower half is the row's place in shared memory, and the upper its list of columns.
        int packed;
    };
    // Where the elements of one word are, from their row's place, in 16 bits each. A row has a
    // *head* of elements before its first whole word, and there is a list for each length of that.
    struct alignas(per_word > 2 ? 8 : 4) Columns {
        unsigned pair[(per_word + 1) / 2];
    };
    static constexpr unsigned past_the_end = 0xffff;

    static KERNEL_FUNCTION void make_tables(const Tiled& job, char* shared, unsigned block,
                                            unsigned thread) {
        if (thread < job.from_row_count || thread < job.to_row_count) {
            int to = job.to_start, from = job.from_start + job.row_offset;
#pragma unroll 1
            for (int i = 0; i < job.grid_count; ++i) {
                const GridAxis axis = job.grid[i];
                const unsigned rest = axis.tiles.into(block);
                const unsigned start = (block - rest * axis.tiles.value) * axis.size;
                const int step = start < axis.last_start ? start : axis.last_start;
                to += step * axis.to;
                from += step * axis.from;
                block = rest;
            }
            if (per_word > 1 && !thread)
                at<int>(shared, job.flag) = from < job.safe_low || from > job.safe_high;
            list_source_rows(job, shared, from, thread);
            list_target_rows(job, shared, to, from & (word - 1), thread);
        }
        // The last threads take these, since the first may have rows.
        list_columns(job, shared, threads - 1 - thread);
    }

    static KERNEL_FUNCTION void list_source_rows(const Tiled& job, char* shared, int from,
                                                 unsigned thread) {
#pragma unroll 1
        for (unsigned row = thread; row < job.from_row_count; row += threads) {
            unsigned index = row;
            int global, local;
            locate<1>(job.from_rows, &index, &global, &local);
            const int before = row * job.from_words.value;
            at<SourceRow>(shared, job.from_table + 8 * row) = {
                ((from + global) >> shift) - before,
                (((from & (word - 1)) + local) >> shift) - before};
        }
    }

    static KERNEL_FUNCTION void list_target_rows(const Tiled& job, char* shared, int to, int lead,
                                                 unsigned thread) {
#pragma unroll 1
        for (unsigned row = thread; row < job.to_row_count; row += threads) {
            unsigned index = row;
            int global, local;
            locate<1>(job.to_rows, &index, &global, &local);
            const Divisor pieces = job.to_rows.axis[0].length;
            if (row + 1 == (pieces.into(row) + 1) * pieces.value) {
                global -= job.last_piece_to;
                local -= job.last_piece_shared;
            }
            const int head = (-(to + global) & (word - 1)) / size,
                      before = row * job.to_words.value;
            const int list = head * job.list_words.value - before;
            at<TargetRow>(shared, job.to_table + 8 * row) = {
                ((to + global + word - 1) >> shift) - before,
                list * 0x10000 + lead + job.shared_start + local};
        }
    }

    static KERNEL_FUNCTION int column_entry(const Tiled& job, int list, int column) {
        return job.column_table + list * job.list_words.value * sizeof(Columns) +
               (per_word > 1 ? 2 : 4) * column;
    }

    static KERNEL_FUNCTION void list_columns(const Tiled& job, char* shared, unsigned thread) {
        const int lists = job.edge_total ? per_word : 1;
#pragma unroll 1
        for (int column = thread; column < int(job.piece_length) + lists - 1; column += threads) {
            unsigned index = column;
            int unused, offset;
            locate<1>(job.columns, &index, &unused, &offset);
            offset = column < int(job.piece_length) ? job.column_start + offset : past_the_end;
            if (per_word == 1) at<int>(shared, column_entry(job, 0, column)) = offset;
#pragma unroll
            for (int head = 0; head < per_word; ++head) {
                const unsigned slot = column - head;
                if (per_word > 1 && head < lists && slot < job.list_words.value * per_word)
                    at<unsigned short>(shared, column_entry(job, head, slot)) = offset;
            }
        }
    }

    template <class Row>
    static KERNEL_FUNCTION Row row_of(const char* shared, unsigned table, int number) {
        return reinterpret_cast<const Row*>(shared + table)[number];
    }

    // The last batch is moved back to end with the tile, which spares every word a check.
    template <int count>
    static KERNEL_FUNCTION void load_batch(const Tiled& job, char* shared, unsigned first,
                                           unsigned thread) {
        const unsigned last = job.from_total - count * threads;
        const int start = (first < last ? first : last) + thread;
        Word values[count];
        int local[count];
#pragma unroll
        for (int j = 0; j < count; ++j) {
            const auto row =
                row_of<SourceRow>(shared, job.from_table, job.from_words.into(start + j * threads));
            local[j] = row.shared;
            values[j] =
                (reinterpret_cast<const Word*>(job.from) + (start + row.global))[j * threads];
        }
#pragma unroll
        for (int j = 0; j < count; ++j)
            (reinterpret_cast<Word*>(shared) + start + local[j])[j * threads] = values[j];
    }

    // For a small tile, and at the two ends of the array, where a word can reach outside it.
    static KERNEL_FUNCTION void load_carefully(const Tiled& job, char* shared, unsigned thread) {
        const auto is_inside = [&](int offset, int bytes) {
            return per_word == 1 || (offset >= job.from_low && offset <= job.from_high - bytes);
        };
        const auto offsets = [&](unsigned wanted) {
            const int index = wanted < job.from_total ? wanted : thread;
            const auto row = row_of<SourceRow>(shared, job.from_table, job.from_words.into(index));
            return SourceRow{(row.global + index) * word, (row.shared + index) * word};
        };
        bool met_an_end = false;
#pragma unroll 1
        for (unsigned start = thread; start < job.from_total; start += threads * batch / 2) {
            SourceRow places[batch / 2];
            Word values[batch / 2] = {};
#pragma unroll
            for (int j = 0; j < batch / 2; ++j) {
                places[j] = offsets(start + j * threads);
                is_inside(places[j].global, word)
                    ? void(values[j] = at<Word>(job.from, places[j].global))
                    : void(met_an_end = true);
            }
#pragma unroll
            for (int j = 0; j < batch / 2; ++j) at<Word>(shared, places[j].shared) = values[j];
        }
#pragma unroll 1
        for (unsigned index = thread; met_an_end && index < job.from_total; index += threads) {
            const SourceRow place = offsets(index);
#pragma unroll 1
            for (int i = 0; i < word && !is_inside(place.global, word); ++i) {
                if (is_inside(place.global + i, 1))
                    shared[place.shared + i] = job.from[place.global + i];
            }
        }
    }

    static KERNEL_FUNCTION void load(const Tiled& job, char* shared, unsigned thread) {
        if (job.from_total < threads * batch / 2 || (per_word > 1 && at<int>(shared, job.flag)))
            return load_carefully(job, shared, thread);
#pragma unroll 1
        for (unsigned first = 0; first < job.from_total;) {
            const unsigned left = job.from_total - first;
            if (left > threads * batch * 3 / 4 && job.from_total >= threads * batch) {
                load_batch<batch>(job, shared, first, thread), first += threads * batch;
            } else if (left > threads * batch / 2 && job.from_total >= threads * batch * 3 / 4) {
                load_batch<batch * 3 / 4>(job, shared, first, thread),
                    first += threads * batch * 3 / 4;
            } else if (left > threads * batch / 4) {
                load_batch<batch / 2>(job, shared, first, thread), first += threads * batch / 2;
            } else {
                load_batch<batch / 4>(job, shared, first, thread), first += threads * batch / 4;
            }
        }
    }

    static KERNEL_FUNCTION Word gather(const char* shared, unsigned place, Columns columns) {
        if constexpr (per_word == 1) {
            return at<Word>(shared, place + columns.pair[0]);
        } else {
            unsigned value = 0;
#pragma unroll
            for (int i = 0; i < per_word; ++i) {
                const unsigned pair = columns.pair[i / 2] + place * 0x10001;
                value += unsigned(at<Unit>(shared, i % 2 ? pair >> 16 : pair & 0xffff))
                         << 8 * size * i;
            }
            return value;
        }
    }

    static KERNEL_FUNCTION void store_word(const Tiled& job, const char* shared, int start,
                                           int more) {
        const auto row = row_of<TargetRow>(shared, job.to_table, job.to_words.into(start + more));
        const auto columns = row_of<Columns>(shared + more * sizeof(Columns), job.column_table,
                                             start + (row.packed >> 16));
        if (per_word == 1 || columns.pair[(per_word - 1) / 2] < past_the_end << 16)
            (reinterpret_cast<Word*>(job.to) + (start + row.global))[more] =
                gather(shared, row.packed & 0xffff, columns);
    }

    static KERNEL_FUNCTION void store(const Tiled& job, const char* shared, unsigned thread) {
        int start = thread;
#pragma unroll 1
        for (; start + 3 * threads < int(job.to_total); start += 4 * threads) {
#pragma unroll
            for (int j = 0; j < 4; ++j) store_word(job, shared, start, j * threads);
        }
#pragma unroll 1
        for (; start < int(job.to_total); start += threads) store_word(job, shared, start, 0);
        if (per_word > 1) store_edges(job, shared, thread);
    }

    // Each row has a thread for every element that could lie before its words, or after them.
    static KERNEL_FUNCTION void store_edges(const Tiled& job, const char* shared, unsigned thread) {
        const int length = job.piece_length, slot = thread % per_word;
#pragma unroll 1
        for (unsigned index = thread; index < job.edge_total; index += threads) {
            const int number = index / (2 * per_word), before = number * job.to_words.value;
            const TargetRow row = row_of<TargetRow>(shared, job.to_table, number);
            const int head = job.list_words.into((row.packed >> 16) + before);
            const bool is_tail = thread & per_word;
            const int column = slot + (is_tail ? head + ((length - head) & -per_word) : 0);
            if (column >= length || (is_tail ? length < head : slot >= head)) continue;
            const int place =
                (row.packed & 0xffff) + at<unsigned short>(shared, column_entry(job, 0, column));
            at<Unit>(job.to, (row.global + before) * word + (column - head) * size) =
                at<Unit>(shared, place);
        }
    }
};

}  // namespace kernel
}  // namespace interop
