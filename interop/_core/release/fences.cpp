// The fences that held blocks wait for.
#include "_core/cuda/fence.h"
#include "_core/release/queue.h"

namespace interop {

Ref<Mark> ReleaseQueue::next_fence(Context& context) {
    Lock lock(mutex_);
    for (const Ref<Mark>& mark : open_fences_) {
        if (&mark->event.context == &context) return mark;
    }
    open_fences_.push_back(Ref<Mark>::adopt(new Mark(*context.anyone)));
    if (!fences_wanted_) wanted_since_ = Clock::now();
    fences_wanted_ = true;
    return open_fences_.back();
}

// Looking for captures takes microseconds, so in a tight loop one fence serves many releases.
bool ReleaseQueue::fence_is_due() const {
    return fences_wanted_ && Clock::now() - last_fence_.load() > std::chrono::microseconds(200);
}

void ReleaseQueue::take_fence(Mark& mark) {
    Context& context = mark.event.context;
    const bool alive = context.alive();
    std::optional<NoCapture> granted;
    if (alive && !granted.emplace(context)) return;
    // Making a stream may block, and so must not happen under the lock.
    if (alive && &context.whole != &context) context.relay();
    std::unique_lock lock(mutex_);
    const auto open = std::find_if(open_fences_.begin(), open_fences_.end(),
                                   [&](const Ref<Mark>& each) { return each.get() == &mark; });
    if (open == open_fences_.end()) return;
    // From here on, a release needs a later fence.
    open_fences_.erase(open);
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
    if (mark.state == Mark::unrecorded) open_fences_.push_back(&mark);
    fences_wanted_ = !open_fences_.empty();
}

bool ReleaseQueue::settle_soon() {
    if (!held_.count() || deferring() || exiting || forked) return false;
    take_fences();
    const Marks latest = locked([&] {
        const Held* held = held_.find(held_.latest());
        return held ? held->marks : Marks();
    });
    for (const Ref<Mark>& mark : latest) mark->passes_soon();
    settle_finished(unset);
    return true;
}

// Where that is allowed. Returns those that were wanted.
Marks ReleaseQueue::take_fences() {
    if (!fences_wanted_) return {};
    // Whoever wants the fences taken must also wait for one that another thread is blocked in.
    static auto& turns = *new std::recursive_mutex;
    std::unique_lock turn(turns, std::defer_lock);
    if (fence_blocks()) blocking([&] { return turn.lock(), 0; });
    last_fence_ = Clock::now();
    Marks wanted;
    {
        Lock lock(mutex_);
        wanted = Marks(open_fences_.data(), open_fences_.size());
    }
    for (const Ref<Mark>& mark : wanted) take_fence(*mark);
    return wanted;
}

}  // namespace interop
