#include "core/release/large_frees.h"

#include <algorithm>

#include "core/cuda/waits.h"
#include "core/release/policy.h"

namespace interop {

void LargeFrees::add(Ref<Mark> mark, size_t bytes) {
    Lock lock(mutex_);
    frees_.push_back({std::move(mark), bytes, true});
    ++count_;
}

void LargeFrees::settle_latest() {
    std::unique_lock lock(mutex_);
    if (frees_.empty() || !std::exchange(frees_.back().is_new, false)) return;
    const Free latest = frees_.back();
    lock.unlock();
    if (!latest.mark->passes_soon() &&
        MemoryPolicy::is_scarce(latest.mark->event.context, latest.bytes))
        MemoryPolicy::wait_briefly(Marks(&latest.mark, 1));
    settle_finished();
}

void LargeFrees::settle_finished() {
    Marks finished;
    {
        Lock lock(mutex_);
        const auto is_over = [&](const Free& free) {
            try {
                if (!free.mark->passed()) return false;
                finished.push_back(free.mark);
            } catch (const CudaError&) {  // the program's next call reports what is wrong
            }
            return true;
        };
        frees_.erase(std::remove_if(frees_.begin(), frees_.end(), is_over), frees_.end());
        count_ = frees_.size();
    }
    for (const Ref<Mark>& mark : finished) {
        if (mark->event.context.alive()) mark->event.wait_on_host();
    }
}

void LargeFrees::settle_all() {
    Marks marks;
    {
        Lock lock(mutex_);
        for (const Free& free : frees_) marks.push_back(free.mark);
    }
    wait_for_marks(marks);
    settle_finished();
}

}  // namespace interop
