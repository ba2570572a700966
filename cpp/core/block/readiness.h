// Bytes whose writes are all behind some marks. Whoever wants them waits for those, and not for
// later work on the writers' streams. Any new writer ends that, through whichever block it comes.
#pragma once

#include <optional>

#include "core/base/interval_tree.h"
#include "core/block/layout.h"
#include "core/block/user.h"
#include "core/cuda/mark.h"

namespace interop {

class Allocation;

struct Bytes {
    const void* start;
    size_t size;
};

namespace readiness {

struct Ready {
    Marks writes;
    // A writer has to wait for these as well.
    Users readers;
};

// The program's word, or ours after a copy into memory that nothing else has the address of.
enum class Source { program, copy };

inline std::atomic<size_t> count{0};
inline bool any() { return count.load(std::memory_order_relaxed); }

// If `layout` has gaps, only its own elements are meant. `bytes` is not empty.
void begin(const Allocation& block, Bytes bytes, const Layout* layout, Source source, Ready ready);
std::optional<Ready> find(Bytes bytes, const Layout& layout);

// These two are for whatever overlaps `bytes`.
void note_reader(Bytes bytes, Stream& stream);
void end(Bytes bytes);
// What began through this block, and from that source if one is given. `range` is its History.
void end_own(const Allocation& block, const Interval& range,
             std::optional<Source> source = {}) noexcept;

}  // namespace readiness
}  // namespace interop
