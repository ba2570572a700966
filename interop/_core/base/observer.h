// Lets a tool see the blocks that resources hand out, and the bytes that are lent to consumers.
#pragma once

#include <atomic>
#include <cstddef>

namespace interop {

using Observer = void (*)(bool is_new, const void* start, size_t bytes) noexcept;
inline std::atomic<Observer> observer{nullptr};

inline void observe(bool is_new, const void* start, size_t bytes) {
    if (const Observer tell = observer.load(std::memory_order_relaxed)) tell(is_new, start, bytes);
}

}  // namespace interop
