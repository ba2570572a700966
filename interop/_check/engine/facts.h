// What the checker remembers of blocks and of the work that touches them.
#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <string_view>

#include "_check/engine/order.h"

namespace check {

// Interned, so that it lasts and compares by address. Null for none.
using Name = const std::string*;
Name intern(std::string_view text);
// intern() takes it, after any other lock.
inline std::mutex names_mutex;

// A line of the program.
struct Site {
    Name file = nullptr;
    int line = 0;
    // The thread runs none of the program's code, so this is the latest line of another thread.
    bool borrowed = false;
};

struct Range {
    bool has(uintptr_t address) const { return begin <= address && address < end; }
    bool overlaps(Range other) const { return begin < other.end && other.begin < end; }
    bool covers(Range other) const { return begin <= other.begin && other.end <= end; }
    Range within(Range other) const {
        return {std::max(begin, other.begin), std::min(end, other.end)};
    }

    uintptr_t begin = 0, end = 0;
};

struct HandOver {
    Range range;
    Site site;
    Name producer = nullptr, protocol = nullptr, consumer = nullptr;
    uint64_t serial = 0;  // of the latest work before it
};

// As a block's home: the legacy stream, or the per-thread one.
inline constexpr Key default_stream = 1;

struct Block {
    Range range;
    Name pool = nullptr;
    Site allocated = {};
    // The stream that it was allocated for, or 0.
    Key home = 0;
    // A pool that we cannot see may have divided it into many arrays.
    bool maybe_divided = false;
    // The host can write it, so its first use here may well be a read.
    bool written_elsewhere = false;
    // Its pool does not tell us of allocations, so a use after its free is by the next owner.
    bool reused_unseen = false;

    bool live = true;
    Site freed = {};
    uint64_t uses = 0;
    std::vector<HandOver> hand_overs = {};  // the latest few
};

enum class Effect { unknown, reads, writes, allocates };

struct Touch {
    // An empty range is a bare pointer, from which the work may reach to the end of the block.
    Range range;
    Effect effect = Effect::unknown;
    // It touches every byte of the range. Otherwise only the first is known.
    bool dense = false;
    // False for a word in a kernel's parameters that may be stale padding.
    bool sure = true;
};

// A kernel, a copy or a fill.
struct Work {
    Name name = nullptr;
    Name operation = nullptr;  // the library's, if known
    std::vector<Touch> touches = {};
};

struct Use : Touch {
    Moment moment;
    Key stream;
    StreamKind stream_kind;
    Name name, operation;
    bool in_graph;
    Site site;
    std::shared_ptr<Block> block;
    bool is_first;
    uint64_t serial;
};

}  // namespace check
