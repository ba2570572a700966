// Calls that order all the streams of a context. A primary context's cover its green ones too.
#include "checker/watch/calls.h"
#include "checker/watch/kernels.h"

namespace check {
namespace {

Key key_for(const Call& call, CUcontext context) {
    return key_of(context ? context : call.context);
}

Key key_for(const Call&, CUgreenCtx green) {
    CUcontext context = nullptr;
    DRIVER(cuCtxFromGreenCtx, &context, green);
    return key_of(context);
}

void wait_for_context(const Call& call, CUcontext context) {
    host_wait(call, [&] { return Watched()->order.of_context(key_for(call, context)); });
}

// The green context has retained the primary one, so this neither starts nor ends it.
void green_created(const Call& call, CUgreenCtx* green, CUdevResourceDesc, CUdevice device,
                   unsigned) {
    CUcontext primary;
    if (DRIVER(cuDevicePrimaryCtxRetain, &primary, device)) return;
    DRIVER(cuDevicePrimaryCtxRelease, device);
    const Key key = key_for(call, *green);
    if (key != key_of(primary)) Watched()->order.nest(key, key_of(primary));
}

// A driver for CUDA 12 will not say which context such a stream has.
void green_stream_created(const Call& call, CUstream* stream, CUgreenCtx green, unsigned, int) {
    const Key context = key_for(call, green);
    const Watched engine;
    engine->order.close(key_of(*stream));
    engine->order.open(key_of(*stream), context, StreamKind::non_blocking);
}

}  // namespace

void add_context_handlers(Handlers& handlers) {
    const auto recorded = [](const Call& call, auto context, CUevent event) {
        const Key key = key_for(call, context);
        Watched()->order.record_context(key_of(event), key);
    };
    const auto awaited = [](const Call& call, auto context, CUevent event) {
        const Key key = key_for(call, context);
        Watched()->order.wait_context(key, key_of(event));
    };
    ON(cuCtxRecordEvent, after_success, recorded);
    ON(cuCtxWaitEvent, after_success, awaited);
    ON(cuGreenCtxRecordEvent, after_success, recorded);
    ON(cuGreenCtxWaitEvent, after_success, awaited);
    ON(cuGreenCtxCreate, after_success, green_created);
    ON(cuGreenCtxStreamCreate, after_success, green_stream_created);

    ON_SYMBOL("cuCtxSynchronize", (), both,
              [](const Call& call) { wait_for_context(call, nullptr); });
    ON_SYMBOL("cuCtxSynchronize_v2", (CUcontext), both, wait_for_context);

    // Its pinned memory goes with it, and those addresses may then be anyone's.
    ON(cuCtxDestroy, both, [](const Call& call, CUcontext context) {
        if (!call.result) Watched()->pages.drop(HostPages::everything);
        wait_for_context(call, context);
    });
    ON(cuDevicePrimaryCtxReset, before, [](const Call&, CUdevice) {
        forget_kernels(nullptr);
        Watched()->pages.drop(HostPages::everything);
    });
}

}  // namespace check
