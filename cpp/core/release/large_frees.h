// The driver passes a pool's memory on to other pools, and to cuMemAlloc, only once the host has
// *waited* for its free. A query does not count. So the host waits for each large one, when that
// no longer takes any time, or at once if the GPU is short of memory.
#pragma once

#include <vector>

#include "core/cuda/mark.h"

namespace interop {

class LargeFrees {
public:
    // That many bytes have been freed before the mark.
    void add(Ref<Mark> mark, size_t bytes);
    bool any() const { return count_.load(std::memory_order_relaxed); }

    // Straight after a free.
    void settle_latest();
    // Never blocks.
    void settle_finished();
    // For a library that has run out.
    void settle_all();

private:
    struct Free {
        Ref<Mark> mark;
        size_t bytes;
        bool is_new;
    };

    std::mutex mutex_;
    std::vector<Free> frees_;       // mutex_
    std::atomic<size_t> count_{0};  // written under mutex_
};

}  // namespace interop
