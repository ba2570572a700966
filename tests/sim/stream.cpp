// Streams and events.
#include "state.h"

using namespace sim;

namespace {

CUevent checked(CUevent event) {
    if (event->dead || !event->context->alive)
        violate("dead event handle", CUDA_ERROR_INVALID_HANDLE);
    return event;
}

void record(CUevent event, CUcontext context, Clock clock, uint64_t capture) {
    if (checked(event)->context != context)
        violate("the event is of another context", CUDA_ERROR_INVALID_HANDLE);
    event->clock = std::move(clock);
    event->captured_in = capture;
}

// What the host would wait for.
Clock awaited(CUstream handle) {
    CUstream stream = resolve(handle);
    if (stream->capture) invalidate(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    unsafe_call();
    return position(stream);
}

Clock awaited(CUevent event) {
    if (auto capture = captures.find(checked(event)->captured_in); capture != captures.end()) {
        invalidate(capture->second, CUDA_ERROR_CAPTURED_EVENT);
    }
    unsafe_call();
    return event->clock;
}

void wait(CUstream stream, CUevent event, unsigned flags) {
    if (flags & CU_EVENT_WAIT_EXTERNAL) {
        if (!stream->capture) throw CUDA_ERROR_ILLEGAL_STATE;
        return enqueue(stream, {{}, [] { return true; }, checked(event)->clock});
    }
    auto found = captures.find(checked(event)->captured_in);
    CaptureSession* source = found == captures.end() ? nullptr : &found->second;
    if (stream->capture && stream->capture != source) {
        invalidate(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
    }
    if (source && !stream->capture) {
        // Legal on a GPU, but the capture then fails unless the stream is joined back.
        if (stream == stream->context->legacy)
            invalidate(*source, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
        stream->capture = source;
        source->members.insert(stream);
    }
    if (source) {
        stream->leaves.insert(stream->leaves.end(), event->leaves.begin(), event->leaves.end());
        source->unjoined.erase(event->recorded_on);
        if (stream != source->origin) source->unjoined.insert(stream);
        return;
    }
    position(stream);
    join(stream->clock, event->clock);
}

}  // namespace

CUstream sim::new_stream(CUcontext context, bool blocking) {
    return *context->streams.insert(new CUstream_st{context, ++last_id, blocking}).first;
}

CUstream sim::resolve(CUstream handle) {
    if (!handle || handle == CU_STREAM_LEGACY) return current_context()->legacy;
    if (handle == CU_STREAM_PER_THREAD) {
        // Thread ids are reissued, so a thread's first call clears out its predecessor's streams.
        thread_local CUcontext met[8] = {};
        CUcontext context = current_context();
        CUstream& own = context->per_thread[std::this_thread::get_id()];
        CUcontext* seen = met;
        while (*seen && *seen != context && seen < met + 7) ++seen;
        if (!own || *seen != context) own = new_stream(context, true);
        *seen = context;
        return own;
    }
    if (handle->dead) violate("dead stream handle", CUDA_ERROR_INVALID_HANDLE);
    return handle;
}

extern "C" {

CUresult cuStreamCreate(CUstream* stream, unsigned flags) API(
    *stream = new_stream(current_context(), !(flags & CU_STREAM_NON_BLOCKING));
    ++live_streams)

INDIRECT(cuStreamDestroy_v2, CUstream handle) API(
    CUstream stream = resolve(handle);
    if (stream->capture) invalidate(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    stream->dead = true;
    --live_streams)

CUresult cuGreenCtxStreamCreate(CUstream* stream, CUgreenCtx green, unsigned, int) API(
    *stream = new_stream(reinterpret_cast<CUcontext>(green), false);
    ++live_streams)

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) API(
    if (resolve(stream)->context->primary && has("12")) throw CUDA_ERROR_NOT_SUPPORTED;
    *context = resolve(stream)->context)

#ifndef SIM_CUDA_12_2
CUresult cuStreamGetGreenCtx(CUstream stream, CUgreenCtx* green) API(
    CUcontext context = resolve(stream)->context;
    *green = context->primary ? reinterpret_cast<CUgreenCtx>(context) : nullptr)

CUresult cuCtxRecordEvent(CUcontext context, CUevent event) API(
    whole_context_call(context);
    record(event, context, position(context), 0))
#endif

CUresult cuStreamGetId(CUstream handle, unsigned long long* id) API(
    CUstream stream = resolve(handle);
    if (stream->capture) invalidate(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    *id = stream->id)

CUresult cuStreamGetFlags(CUstream stream, unsigned* flags) API(*flags = !resolve(stream)->blocking)
CUresult cuStreamQuery(CUstream stream) API(if (!observe(awaited(stream))) throw CUDA_ERROR_NOT_READY)
CUresult cuStreamSynchronize(CUstream stream) API(wait_for(awaited(stream)))
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) API(wait(resolve(stream), event, flags))

// On a thread of its own, as the driver does it.
CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* argument) API(
    enum { waiting, running, over };
    const auto state = std::make_shared<std::atomic<int>>(waiting);
    enqueue(resolve(stream), {{}, [=] {
        if (int was = waiting; state->compare_exchange_strong(was, running)) {
            std::thread([=] {
                function(argument);
                *state = over;
            }).detach();
        }
        return *state == over;
    }}))

CUresult cuEventCreate(CUevent* event, unsigned) API(
    *event = new CUevent_st{current_context()};
    ++live_events)

CUresult cuEventDestroy(CUevent event) API(
    checked(event)->dead = true;
    --live_events)

CUresult cuEventRecord(CUevent event, CUstream handle) API(
    CUstream stream = resolve(handle);
    record(event, stream->context, stream->capture ? Clock() : position(stream),
           stream->capture ? stream->capture->id : 0);
    event->leaves = stream->leaves;
    event->recorded_on = stream)

CUresult cuEventQuery(CUevent event) API(if (!observe(awaited(event))) throw CUDA_ERROR_NOT_READY)
CUresult cuEventSynchronize(CUevent event) API(wait_for(awaited(event)))
}
