// Streams, events, and the ways in which the host learns that work is over.
#include <pthread.h>

#include "_check/watch/calls.h"

namespace check {
namespace {

// A host wait covers the work that was queued when it began, and not what other threads add.
template <class Snapshot>
void host_wait(const Call& call, Snapshot snapshot) {
    static thread_local Clock awaited;
    call.result ? Watched()->order.learn(awaited) : void(awaited = snapshot());
}

template <class Act>
void on_stream(const Call& call, CUstream handle, Act act) {
    const std::optional<Key> key = running_stream(call, handle);
    if (!key) return;
    const Watched engine;
    if (Order::Stream* stream = engine->order.find(*key)) act(engine->order, *stream);
}

void wait_for_stream(const Call& call, CUstream handle) {
    host_wait(call, [&] {
        Clock clock;
        on_stream(call, handle,
                  [&](Order& order, auto& stream) { clock = order.of_stream(stream); });
        return clock;
    });
}

void wait_for_event(const Call& call, CUevent event) {
    host_wait(call, [&] { return Watched()->order.of_event(key_of(event)); });
}

Key context_of(const Call& call, CUcontext context) {
    return key_of(context ? context : call.context);
}

void wait_for_context(const Call& call, CUcontext context) {
    host_wait(call, [&] { return Watched()->order.of_context(context_of(call, context)); });
}

// The program learns that the stream has come this far when its function runs, so ours goes first.
void before_host_function(const Call& call, CUstream handle) {
    std::unique_ptr<Clock> reached;
    on_stream(call, handle, [&](Order& order, Order::Stream& stream) {
        order.step(stream);
        reached = std::make_unique<Clock>(stream.clock);
    });
    const CUhostFn learn = [](void* data) {
        const std::unique_ptr<Clock> clock(static_cast<Clock*>(data));
        Watched()->order.learn(*clock);
    };
    if (reached && !DRIVER(cuLaunchHostFunc, explicit_handle(call, handle), learn, reached.get()))
        static_cast<void>(reached.release());
}

void record(const Call& call, Key event, CUstream handle) {
    on_stream(call, handle, [&](Order& order, auto& stream) { order.record(event, stream); });
}

void wait(const Call& call, CUstream handle, Key event) {
    on_stream(call, handle, [&](Order& order, auto& stream) { order.wait(stream, event); });
}

}  // namespace

CUstream explicit_handle(const Call& call, CUstream stream) {
    return stream ? stream : call.per_thread ? CU_STREAM_PER_THREAD : CU_STREAM_LEGACY;
}

std::optional<Key> running_stream(const Call& call, CUstream stream) {
    stream = explicit_handle(call, stream);
    CUcontext context = call.context;
    // Real handles are aligned, so they never equal these.
    Key key = key_of(context) + 1;
    StreamKind kind = StreamKind::legacy;
    if (stream != CU_STREAM_LEGACY) {
        CUstreamCaptureStatus status;
        if (DRIVER(cuStreamIsCapturing, stream, &status) || status) return {};
        key = (key_of(context) << 16 ^ pthread_self()) | 3;
        kind = StreamKind::per_thread;
    }
    if (stream != CU_STREAM_LEGACY && stream != CU_STREAM_PER_THREAD) {
        key = key_of(stream);
        if (Watched()->order.find(key)) return key;
        unsigned flags = 0;
        DRIVER(cuStreamGetFlags, stream, &flags);
        DRIVER(cuStreamGetCtx, stream, &context);
        kind = flags & CU_STREAM_NON_BLOCKING ? StreamKind::non_blocking : StreamKind::blocking;
    }
    Watched()->order.open(key, key_of(context), kind);
    return key;
}

void submit(const Call& call, CUstream handle, const Work& work) {
    const std::optional<Key> key = running_stream(call, handle);
    if (!key) return remember_captured(explicit_handle(call, handle), work);
    const Site site = current_site();
    const Watched engine;
    if (Order::Stream* stream = engine->order.find(*key)) engine->run(work, *stream, site);
}

void add_order_handlers(Handlers& handlers) {
    // A context's end frees its streams' handles without a word.
    const auto created = [](const Call&, CUstream* stream, auto...) {
        Watched()->order.close(key_of(*stream));
    };
    ON(cuStreamCreate, after_success, created);
    ON(cuStreamCreateWithPriority, after_success, created);
    ON(cuStreamDestroy, before,
       [](const Call&, CUstream stream) { Watched()->order.close(key_of(stream)); });
    ON(cuEventDestroy, before,
       [](const Call&, CUevent event) { Watched()->order.forget_event(key_of(event)); });

    const auto recorded = [](const Call& call, CUevent event, CUstream stream, auto...) {
        record(call, key_of(event), stream);
    };
    ON(cuEventRecord, after_success, recorded);
    ON(cuEventRecordWithFlags, after_success, recorded);
    ON(cuStreamWaitEvent, after_success,
       [](const Call& call, CUstream stream, CUevent event, unsigned) {
           wait(call, stream, key_of(event));
       });
    ON(cuCtxRecordEvent, after_success, [](const Call& call, CUcontext context, CUevent event) {
        Watched()->order.record_context(key_of(event), context_of(call, context));
    });
    ON(cuCtxWaitEvent, after_success, [](const Call& call, CUcontext context, CUevent event) {
        Watched()->order.wait_context(context_of(call, context), key_of(event));
    });

    // A counter in memory serves as an event.
    const auto raised = [](const Call& call, CUstream stream, CUdeviceptr counter, auto...) {
        record(call, counter, stream);
    };
    const auto awaited = [](const Call& call, CUstream stream, CUdeviceptr counter, auto...) {
        wait(call, stream, counter);
    };
    ON(cuStreamWriteValue32, after_success, raised);
    ON(cuStreamWriteValue64, after_success, raised);
    ON(cuStreamWaitValue32, after_success, awaited);
    ON(cuStreamWaitValue64, after_success, awaited);

    ON(cuStreamSynchronize, both, wait_for_stream);
    ON(cuStreamQuery, both, wait_for_stream);
    ON(cuEventSynchronize, both, wait_for_event);
    ON(cuEventQuery, both, wait_for_event);
    for (const char* symbol : {"cuEventElapsedTime", "cuEventElapsedTime_v2"}) {
        ON_SYMBOL(
            symbol, (float*, CUevent, CUevent), both,
            [](const Call& call, float*, CUevent, CUevent end) { wait_for_event(call, end); });
    }
    ON_SYMBOL("cuCtxSynchronize", (), both,
              [](const Call& call) { wait_for_context(call, nullptr); });
    ON_SYMBOL("cuCtxSynchronize_v2", (CUcontext), both, wait_for_context);
    ON(cuCtxDestroy, both, wait_for_context);

    const auto calls_back = [](const Call& call, CUstream stream, auto...) {
        before_host_function(call, stream);
    };
    ON(cuLaunchHostFunc, before, calls_back);
    ON_SYMBOL("cuLaunchHostFunc_v2", (CUstream), before, calls_back);
    ON(cuStreamAddCallback, before, calls_back);
}

}  // namespace check
