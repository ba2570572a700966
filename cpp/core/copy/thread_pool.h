// Threads that do the host's part of large transfers. They start when first needed, and sleep while
// there is no work. Only a process that can use the driver has any, so a forked child never does.
#pragma once

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <functional>
#include <vector>

#include "core/base/spin_lock.h"

namespace interop {

constexpr size_t most_useful_copy_threads = 12;
// Set by configure(), for which the first is 'auto'.
inline std::atomic<size_t> usual_copy_threads{most_useful_copy_threads},
    most_copy_threads{most_useful_copy_threads};

// The cores that this thread may use.
struct Cores {
    Cores();
    // How many may copy at once. The caller is one of them.
    size_t threads() const { return std::min<size_t>(CPU_COUNT(&set), most); }

    cpu_set_t set;
    size_t most = most_copy_threads;
};

// Numbered pieces of work, which their owner hands out in order as they become possible.
class Pieces {
public:
    // `work` runs on any thread, and must not throw.
    Pieces(const Cores& cores, size_t count, std::function<void(size_t)> work);
    // Drops those that no thread has begun, and waits for the others.
    ~Pieces();
    Pieces(const Pieces&) = delete;

    void hand_out_until(size_t end);
    // How many are done, counting from the first and up to the first that is not.
    size_t done() const { return done_; }
    // Does one on this thread, if the others have enough to go on with.
    bool help();
    // Until done() is more than `seen`.
    void wait_beyond(size_t seen);

private:
    using Held = std::unique_lock<SpinLock>;
    static void* serve(void*);
    void do_next(Held& lock);

    const Cores cores_;
    const std::function<void(size_t)> work_;
    // The rest change only under the thread_pool's lock.
    size_t helpers_, handed_out_ = 0, begun_ = 0, running_ = 0;
    std::atomic<size_t> done_{0};
    std::vector<bool> is_done_;
    std::condition_variable_any one_is_done_;
};

}  // namespace interop
