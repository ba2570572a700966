#include "_core/cuda/fence.h"

#include <chrono>
#include <thread>

#include "_core/cuda/stream.h"

namespace interop {

bool capture_in_sight(Context& context) {
    if (embedder->entered() && embedder->library_is_capturing(context.device)) return true;
    return Stream::any_tied_is_capturing(context);
}

void record_fence(const Event& event) {
    ContextScope scope(event.context);
    RelaxedCapture relaxed;
    CU(cuCtxRecordEvent, event.context.handle, event.handle);
}

void record_fence_when_possible(const Event& event) {
    using namespace std::chrono;
    const auto deadline = steady_clock::now() + seconds(own_deferrals ? 0 : 5);
    while (!may_fence(event.context)) {
        if (steady_clock::now() >= deadline) {
            fail<BufferError>(
                "this memory has a user on an unknown stream, and waiting for it takes a context "
                "fence, which is not allowed during a graph capture or defer_cleanup(). Export it "
                "beforehand, or name the producer's stream with wrap(..., stream=...)");
        }
        blocking([] { return std::this_thread::sleep_for(microseconds(200)), 0; });
    }
    record_fence(event);
}

}  // namespace interop
