#include "core/cuda/fence.h"

#include "core/cuda/stream.h"

namespace interop {

NoCapture::NoCapture(Context& context) {
    const auto is_excluded = [] { return deferring() || Exclusion::any(Exclusion::capture); };
    if (is_excluded()) return;
    // This comes first, since it can let other threads run.
    if (embedder->entered() && embedder->library_is_capturing(context.device)) return;
    pass_.emplace();
    if (!*pass_ || is_excluded() || Stream::any_tied_is_capturing(context)) pass_.reset();
}

void record_fence(const Event& event, const NoCapture&) {
    Context &context = event.context, &whole = context.whole;
    ContextScope scope(whole);
    RelaxedCapture relaxed;
    if (fence_blocks()) {
        CU_BLOCKING(cuCtxSynchronize);
        return context.relay().record(event);
    }
    if (&whole == &context) return CU(cuCtxRecordEvent, context.handle, event.handle);
    const Event behind_all(whole);
    CU(cuCtxRecordEvent, whole.handle, behind_all.handle);
    context.relay().wait(behind_all);
    context.relay().record(event);
}

Ref<Mark> fence_now(Context& context, const NoCapture& granted) {
    auto fence = Ref<Mark>::adopt(new Mark(*context.anyone));
    record_fence(fence->event, granted);
    fence->state = Mark::recorded;
    return fence;
}

void record_fence_when_possible(const Event& event) {
    const auto recorded = [&] {
        const NoCapture granted(event.context);
        if (granted) record_fence(event, granted);
        return bool(granted);
    };
    const bool hopeless = Exclusion::by_this_thread(Exclusion::deferral) ||
                          Exclusion::by_this_thread(Exclusion::capture);
    if (!wait_until(recorded, std::chrono::seconds(hopeless ? 0 : 5))) {
        fail<BufferError>(
            "this memory has a user on an unknown stream, and waiting for it takes a context "
            "fence, which is not allowed during a graph capture or defer_cleanup(). Export it "
            "beforehand, or name the producer's stream with wrap(..., stream=...)");
    }
}

}  // namespace interop
