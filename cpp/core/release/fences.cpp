#include "core/release/fences.h"

#include <algorithm>

#include "core/cuda/fence.h"

namespace interop {

Ref<Mark> Fences::next(Context& context) {
    Lock lock(mutex_);
    for (const Ref<Mark>& mark : open_) {
        if (&mark->event.context == &context) return mark;
    }
    open_.push_back(Ref<Mark>::adopt(new Mark(*context.anyone)));
    if (!wanted_) wanted_since_ = Clock::now();
    wanted_ = true;
    return open_.back();
}

// Looking for captures takes microseconds, so in a tight loop one fence serves many releases.
bool Fences::are_due() const {
    return wanted_ && Clock::now() - last_taken_.load() > std::chrono::microseconds(200);
}

// The program's own next call is the safer place for a fence, so it gets a while to come.
bool Fences::claim_overdue() {
    if (!wanted_ || Clock::now() - wanted_since_.load() <= std::chrono::milliseconds(20))
        return false;
    wanted_since_ = Clock::now();
    return true;
}

void Fences::take_one(Mark& mark) {
    Context& context = mark.event.context;
    const bool alive = context.alive();
    std::optional<NoCapture> granted;
    if (alive && !granted.emplace(context)) return;
    // Making a stream may block, and so must not happen under the lock.
    if (alive && &context.whole != &context) context.relay();
    // The turn ends before the interpreter's lock is taken back, since whoever waits for a turn may
    // have that lock and be unable to let go of it.
    std::optional<Unlocked> unlocked;
    std::unique_lock turn(turn_, std::defer_lock);
    if (fence_blocks()) {
        unlocked.emplace();
        turn.lock();
    }
    std::unique_lock lock(mutex_);
    const auto open = std::find_if(open_.begin(), open_.end(),
                                   [&](const Ref<Mark>& each) { return each.get() == &mark; });
    if (open == open_.end()) return;
    // From here on, a release needs a later fence.
    open_.erase(open);
    if (fence_blocks()) lock.unlock();
    try {
        if (alive) record_fence(mark.event, *granted);
        mark.state = Mark::recorded;
    } catch (const CudaError& error) {
        const bool met_capture = error.code == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
        report_failure(met_capture
                           ? "a context fence invalidated a graph capture that interop could not "
                             "see. Put that capture inside `with interop.defer_cleanup():`"
                           : error.what());
        if (!met_capture) mark.state = Mark::failed;
    }
    if (!lock) lock.lock();
    if (mark.state == Mark::unrecorded) open_.push_back(&mark);
    wanted_ = !open_.empty();
}

Marks Fences::take() {
    if (!wanted_) return {};
    if (fence_blocks()) blocking([&] { Lock wait_for_other_thread(turn_); });
    last_taken_ = Clock::now();
    Marks wanted;
    {
        Lock lock(mutex_);
        wanted = Marks(open_.data(), open_.size());
    }
    for (const Ref<Mark>& mark : wanted) take_one(*mark);
    return wanted;
}

}  // namespace interop
