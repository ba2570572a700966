// Measures one stream's batches: the bytes of the arrays that the program has had alive together.
#pragma once

#include <atomic>
#include <cstddef>
#include <deque>
#include <optional>

namespace interop {

// How many bytes had been wrapped and dropped on its stream, once an array had been wrapped.
struct ByteCounts {
    size_t wrapped = 0, dropped = 0;
};

class Batches {
public:
    // These two need no lock.
    ByteCounts note_wrap(size_t bytes) noexcept {
        wrapped_.fetch_add(bytes, std::memory_order_relaxed);
        return now();
    }
    ByteCounts now() const noexcept {
        return {wrapped_.load(std::memory_order_relaxed), dropped_.load(std::memory_order_relaxed)};
    }

    // The program has let go of an array.
    void note_drop(size_t bytes, std::optional<ByteCounts> known);
    // The largest of late.
    size_t size() const { return peaks_.empty() ? 0 : peaks_.front().bytes; }

private:
    struct Peak {
        size_t bytes;
        size_t until;  // counted in dropped bytes
    };

    std::atomic<size_t> wrapped_{0}, dropped_{0};
    // The drops since the last wrap, and `wrapped_` as they began.
    size_t run_ = 0, run_began_ = 0;
    std::deque<Peak> peaks_;  // each is smaller and later than the one before
};

}  // namespace interop
