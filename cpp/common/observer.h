// Lets a tool see the blocks that resources hand out, the bytes that are lent to consumers,
// those that our own kernels touch, and how we order the work of two processes.
#pragma once

#include <atomic>
#include <cstddef>

namespace interop {

enum class Sight {
    allocated,
    lent,
    // By this thread's next launch. The bytes may have gaps, and those that it writes come first.
    will_write,
    will_read,
    // In these two, `bytes` is a value that some stream, of any process, writes to the word at
    // `start`. The host has seen it there; or this thread's next wait for a word stands for it.
    saw_word,
    relays_word,
};

using Observer = void (*)(Sight sight, const void* start, size_t bytes, bool has_gaps) noexcept;
inline std::atomic<Observer> observer{nullptr};

inline void observe(Sight sight, const void* start, size_t bytes, bool has_gaps = false) {
    if (const Observer tell = observer.load(std::memory_order_relaxed))
        tell(sight, start, bytes, has_gaps);
}

}  // namespace interop
