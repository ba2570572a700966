// What the checker remembers of blocks and of the work that touches them.
#pragma once

#include <algorithm>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

#include "checker/engine/order.h"

namespace check {

// Interned, so that it lasts and compares by address. Null for none.
using Name = const std::string*;
Name intern(std::string_view text);
// intern() takes it, after any other lock.
inline std::mutex names_mutex;

// Whose code a line is. A race happens in the program or in a package, and only passes through
// plumbing: Python's own library, the array libraries' operations, and generated code.
enum class Origin { program, package, plumbing };

// A line of Python, as reached through its callers. Each lasts, and so stands for a whole stack.
struct Frame {
    Frame(const Frame* caller, Name file, int line, Name function, Origin origin)
        : caller(caller), file(file), function(function), line(line), origin(origin) {
        own = origin == Origin::program ? this : caller ? caller->own : nullptr;
        inner = origin != Origin::plumbing ? this : caller ? caller->inner : nullptr;
    }
    Frame(const Frame&) = delete;

    const Frame* caller;
    Name file, function;
    int line;
    Origin origin;
    // From here outwards: the first that is the program's, and the first that is not plumbing.
    const Frame *own, *inner;
};

// Where something happened. Both are null if that is unknown.
struct Site {
    // The program's line that led there, or else the best that there is.
    const Frame* own = nullptr;
    const Frame* stack = nullptr;
    // The thread runs none of the program's code, so `own` is the line that gave it its work.
    bool borrowed = false;
    // Autograd's threads, and others that Python did not start, go by the one that they work for.
    uint32_t thread = 0;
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
    // The program only looked at the array's description, as far as we can tell.
    bool is_a_look = false;
    // Protecting it would order these streams, after this work. Empty and null if unknown.
    std::vector<Key> readers = {};
    std::shared_ptr<const Clock> written = {};
    uint64_t serial = 0;  // of the latest work before it
};

// As a block's home: the legacy stream, or the per-thread one.
inline constexpr Key default_stream = 1;
// As a block's writer.
inline constexpr Key outside_graphs = 1;

// The kinds of memory that the host can touch too. It may have written them before their first use.
enum class Host { none, pinned, registered, managed };

struct Block {
    Range range;
    Name pool = nullptr;
    Site allocated = {};
    // The stream that it was allocated for, or 0.
    Key home = 0;
    // A pool that we cannot see may have divided it into many arrays.
    bool maybe_divided = false;
    // A block inside another inherits these two.
    Host host = Host::none;
    // Those that may be protected, to see the host's accesses. {0, 0} if we may not even read them.
    Range host_pages = {};
    // Its pool does not tell us of allocations, so a use after its free is by the next owner.
    bool reused_unseen = false;

    // It was allocated while a graph was being captured.
    bool in_capture = false;
    // The graph that last wrote it, or `outside_graphs`, or 0. Kept only if it is `in_capture`.
    Key writer = 0;
    // The stream in whose order its pool reuses it, or 0. Unlike `home`, it vouches for no pointer.
    Key reused_on = 0;
    // It is a work area of cuFFT's, all of which a kernel of that library may write.
    bool is_for_fft = false;
    bool is_for_blas = false;  // a workspace that torch keeps for cuBLAS

    // For host memory, once asked: as shared_offset().
    std::optional<Key> shared_offset = {};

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
    // Unless it is 0, not even the first byte is known: the kernel also has numbers that may be
    // offsets. It is a digest of those, so two touches with the same one start at the same place.
    uint64_t shift = 0;
    // A write whose result depends on what was there.
    bool is_update = false;
    // A workspace that the kernel was given, and may not use. It only has to stay allocated.
    bool is_workspace = false;

    // The bytes that lead us to its blocks.
    Range reach() const { return {range.begin, std::max(range.end, range.begin + 1)}; }
    // Those that it touches for certain.
    Range known() const { return dense ? range : Range{range.begin, range.begin + !shift}; }
};

// Whose kernel it is, where that matters.
enum class Maker { unknown, xla, cufft };

// A kernel, a copy or a fill.
struct Work {
    Name name = nullptr;
    Name operation = nullptr;  // the library's, if known
    std::vector<Touch> touches = {};
    // The same for all the work of one call into native code, or 0.
    uint64_t call = 0;
    // Tells apart kernels of one name, which may have been compiled for different offsets.
    Key code = 0;
    // The host waits for it before the call returns.
    bool is_awaited = false;
    Maker maker = Maker::unknown;
};

struct Use : Touch {
    // As the libraries know it.
    Key handle() const { return stream_kind <= StreamKind::per_thread ? default_stream : stream; }

    Moment moment;
    Key stream;
    StreamKind stream_kind;
    Name name, operation;
    bool in_graph;
    Site site;
    std::shared_ptr<Block> block;
    bool is_first;
    uint64_t serial;
    uint64_t call = 0;
    Key code = 0;
    // Its stream's clock, if that was behind a hold.
    std::shared_ptr<const Clock> held = {};
    bool is_on_jaxs_stream = false;
    // The pid, if it is another process's.
    int process = 0;
};

inline Use use_by_host(Touch touch, Site site, std::shared_ptr<Block> block) {
    static const Name host = intern("the host");
    return {touch, {},  0, StreamKind::host, host, nullptr, false, site, std::move(block),
            false, ~0ul};
}

}  // namespace check
