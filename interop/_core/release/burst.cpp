#include "_core/release/burst.h"

#include <time.h>

namespace interop::burst {
namespace {

SpinLock mutex;
Batch& batch = *new Batch;
size_t bytes = 0, releases = 0;
std::atomic<int64_t> tick{0};

int64_t now() noexcept {
    timespec time;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
    return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

}  // namespace

bool gather(Allocation* block) noexcept {
    const int64_t current = now();
    Spin lock(mutex);
    if (current != tick.load(std::memory_order_relaxed)) {
        tick = current;
        releases = 0;
    }
    if (++releases <= prompt_releases || batch.size() == max_blocks ||
        block->size > max_bytes - bytes) {
        return false;
    }
    batch.push_back(block);
    bytes += block->size;
    gathered.store(batch.size(), std::memory_order_relaxed);
    return true;
}

bool is_over() noexcept { return now() != tick.load(std::memory_order_relaxed); }

Batch take() noexcept {
    Spin lock(mutex);
    gathered = bytes = 0;
    return std::move(batch);
}

void end() noexcept { tick = 0; }

void for_each(const std::function<void(const Allocation&)>& visit) {
    Spin lock(mutex);
    for (const Allocation* block : batch) visit(*block);
}

}  // namespace interop::burst
