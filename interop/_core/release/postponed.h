// Released blocks that may not be looked at yet, as during a graph capture.
#pragma once

#include <functional>

#include "_core/block/allocation.h"

namespace interop {

inline std::atomic<size_t> postponed_count{0};

// Takes no lock, so any callback may call it.
void postpone(Allocation* block) noexcept;
// The oldest, or null.
Allocation* next_postponed();
// `visit` runs under a lock.
void for_each_postponed(const std::function<void(const Allocation&)>& visit);

}  // namespace interop
