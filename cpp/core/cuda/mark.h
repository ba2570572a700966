#pragma once

#include <algorithm>

#include "core/base/small_vector.h"
#include "core/cuda/stream.h"

namespace interop {

// A point in a stream's work, or, for a fence, in a whole context's.
struct Mark final : Counted {
    // One that is still to be recorded.
    explicit Mark(Stream& stream) : lane(stream.serial), event(stream.context) {}
    // Behind the work now queued on a stream that is not capturing.
    static Ref<Mark> behind(Stream& stream) {
        auto mark = Ref<Mark>::adopt(new Mark(stream));
        stream.record(mark->event);
        mark->state = recorded;
        return mark;
    }

    // Throws if the driver cannot tell.
    bool passed() {
        if (state == failed) fail<std::runtime_error>("its context fence failed");
        if (state == recorded && (!event.context.alive() || event.done())) state = complete;
        return state == complete;
    }

    // Allows for the time that an idle GPU takes to get there.
    bool passes_soon(std::chrono::microseconds patience = std::chrono::microseconds(200)) {
        const auto deadline = std::chrono::steady_clock::now() + patience;
        while (!passed() && state == recorded && std::chrono::steady_clock::now() < deadline) {
        }
        return state == complete;
    }

    // Marks of one stream complete in order, so only the oldest of each needs polling.
    const uint64_t lane;
    const Event event;
    enum State { unrecorded, recorded, complete, failed };
    std::atomic<State> state{unrecorded};
};
using Marks = SmallVector<Ref<Mark>, 2>;

inline bool are_recorded(const Marks& marks) {
    return std::all_of(marks.begin(), marks.end(), [](const Ref<Mark>& mark) {
        return mark->state == Mark::recorded || mark->state == Mark::complete;
    });
}

// Whether there is nothing left to wait for, which is also so for one that has failed.
inline bool have_passed(const Marks& marks) {
    return std::all_of(marks.begin(), marks.end(), [](const Ref<Mark>& mark) {
        return mark->state == Mark::failed || mark->passed();
    });
}

}  // namespace interop
