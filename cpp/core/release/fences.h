// The fences that held blocks wait for. Those of one context share a mark, which is recorded later,
// for all of them at once.
#pragma once

#include <vector>

#include "core/cuda/mark.h"

namespace interop {

class Fences {
public:
    // Still to be recorded.
    Ref<Mark> next(Context& context);
    // Records them, where that is allowed. Returns those that were wanted.
    Marks take();

    // Whether a call of the program's should take them.
    bool are_due() const;
    // Whether no such call has come in time. The next answer is no for as long again.
    bool claim_overdue();

private:
    using Clock = std::chrono::steady_clock;

    void take_one(Mark& mark);

    // Held while a fence blocks, as it does on old drivers.
    std::mutex turn_;
    std::mutex mutex_;
    std::vector<Ref<Mark>> open_;                                       // mutex_
    std::atomic<bool> wanted_{false};                                   // written under mutex_
    std::atomic<Clock::time_point> wanted_since_{Clock::time_point()};  // no lock
    std::atomic<Clock::time_point> last_taken_{Clock::time_point()};    // no lock
};

}  // namespace interop
