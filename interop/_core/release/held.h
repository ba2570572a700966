// Released blocks whose users have not finished yet.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "_core/block/allocation.h"

namespace interop {

// An event that a released block waits for. Blocks that need a fence share one mark for each
// context, which is recorded later, for all of them at once.
struct Mark final : Counted {
    explicit Mark(Stream& lane) : lane(&lane), event(lane.context) {}

    // Throws if the driver cannot tell.
    bool passed();

    // Marks of one stream complete in order, so only the oldest of each needs polling.
    const Stream* const lane;
    const Event event;
    enum State { unrecorded, recorded, complete, failed };
    std::atomic<State> state{unrecorded};
};
using Marks = SmallVector<Ref<Mark>, 2>;

// The mark that the next fence in this context will record.
Ref<Mark> next_fence(Context& context);
// Records the fences that blocks are waiting for, where that is allowed.
void take_fences();
// Looking for captures takes microseconds, so in a tight loop one fence serves many releases.
bool fence_is_due();

struct Held {
    Allocation* block;
    size_t bytes;
    Marks marks;
    uint64_t age = 0;
    // Why the block can never be shown to be idle, if so.
    std::string failure = {};
};

inline std::atomic<size_t> held_blocks{0}, held_bytes{0};

void hold(Held held);
void for_each_held(const std::function<void(const Allocation&)>& visit);
// A block whose marks have all passed, or have failed. Gives up after `patience` busy streams,
// and carries on from there next time.
std::optional<Held> take_finished(size_t patience);
// The oldest block whose marks have all been recorded.
std::optional<Held> take_oldest();

}  // namespace interop
