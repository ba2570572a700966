// Streams, events, and the ways in which the host learns that work is over.
#include <pthread.h>

#include "checker/watch/calls.h"

namespace check {
namespace {

void wait_for_stream(const Call& call, CUstream handle) {
    host_wait(call, [&] {
        Clock clock;
        on_stream(call, handle,
                  [&](Engine& engine, auto& stream) { clock = engine.order.of_stream(stream); });
        return clock;
    });
}

void wait_for_event(const Call& call, CUevent event) {
    host_wait(call, [&] {
        const Watched engine;
        engine->others.update(key_of(event));
        return engine->order.of_event(key_of(event));
    });
}

// torch's thread that polls every collective, and would hide a missing work.wait().
bool is_nccl_watchdog() {
    static thread_local const bool answer = this_threads_name() == "pt_nccl_watchdg";
    return answer;
}

void query_event(const Call& call, CUevent event) {
    if (!is_nccl_watchdog()) return wait_for_event(call, event);
    if (!call.result) return;
    const Watched engine;
    engine->order.learn_for_reuse(engine->order.of_event(key_of(event)));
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

void submit(const Call& call, CUstream handle, Work work) {
    if (!call.result) return before_work(call, handle, work.is_awaited);
    if (is_housekeeping) work.touches.clear();
    discover(work);
    const std::optional<Key> key = running_stream(call, handle);
    if (!key) return remember_captured(explicit_handle(call, handle), std::move(work));
    const Site site = current_site();
    if (const Watched engine; Order::Stream* stream = engine->order.find(*key)) {
        engine->run(work, *stream, site);
        if (work.is_awaited) engine->learn(stream->clock);
    }
    after_work(call, handle);
}

void record_event(const Call& call, CUevent event, CUstream stream) {
    on_stream(call, stream, [&](Engine& engine, auto& on) {
        engine.order.record(key_of(event), on);
        engine.others.note_record(key_of(event));
    });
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
    ON(cuEventDestroy, before, [](const Call&, CUevent event) {
        const Watched engine;
        engine->order.forget_event(key_of(event));
        engine->others.forget_event(key_of(event));
    });

    const auto recorded = [](const Call& call, CUevent event, CUstream stream, auto...) {
        record_event(call, event, stream);
    };
    ON(cuEventRecord, after_success, recorded);
    ON(cuEventRecordWithFlags, after_success, recorded);
    ON(cuStreamWaitEvent, after_success,
       [](const Call& call, CUstream stream, CUevent event, unsigned) {
           on_stream(call, stream, [&](Engine& engine, auto& on) {
               engine.others.update(key_of(event));
               engine.order.wait(on, key_of(event));
           });
       });

    ON(cuStreamSynchronize, both, wait_for_stream);
    ON(cuStreamQuery, both, wait_for_stream);
    ON(cuEventSynchronize, both, wait_for_event);
    ON(cuEventQuery, both, query_event);
    for (const char* symbol : {"cuEventElapsedTime", "cuEventElapsedTime_v2"}) {
        ON_SYMBOL(
            symbol, (float*, CUevent, CUevent), both,
            [](const Call& call, float*, CUevent, CUevent end) { wait_for_event(call, end); });
    }
}

}  // namespace check
