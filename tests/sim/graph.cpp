// Stream capture, graphs and user objects.
#include "state.h"

using namespace sim;

namespace {

thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

CaptureSession* capture_of(CUstream handle, CUstreamCaptureStatus* status) {
    CUstream stream = resolve(handle);
    if (stream == stream->context->legacy && blocking_capture(stream->context)) {
        throw CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
    }
    *status = !stream->capture               ? CU_STREAM_CAPTURE_STATUS_NONE
              : stream->capture->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                             : CU_STREAM_CAPTURE_STATUS_ACTIVE;
    return stream->capture;
}

void end_capture(CUstream stream, CUgraph* graph) {
    if (!stream->capture) throw CUDA_ERROR_ILLEGAL_STATE;
    const CaptureSession ended = captures.extract(stream->capture->id).mapped();
    for (CUstream member : ended.members) member->capture = nullptr, member->leaves.clear();
    *graph = ended.graph;
    if (!ended.invalidated && ended.unjoined.empty()) return;
    delete ended.graph;
    *graph = nullptr;
    if (!ended.invalidated)
        violate("a stream was pulled into the capture", CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
    throw CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}

}  // namespace

void sim::invalidate(CaptureSession& capture, CUresult result) {
    capture.invalidated = true;
    violate("a capture was invalidated", result);
}

void sim::unsafe_call() {
    if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
    for (auto& [id, capture] : captures) {
        const bool own = capture.thread == std::this_thread::get_id();
        if (own ? capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED
                : capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
                      thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL) {
            invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
        }
    }
}

void sim::whole_context_call(CUcontext context) {
    for (auto& [id, capture] : captures) {
        if (capture.context == context || capture.context->primary == context)
            invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    }
}

CaptureSession* sim::blocking_capture(CUcontext context) {
    for (auto& [id, capture] : captures) {
        if (capture.context == context && capture.origin->blocking) return &capture;
    }
    return nullptr;
}

extern "C" {

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode)
    API(std::swap(*mode, thread_mode))

            INDIRECT(cuStreamBeginCapture_v2, CUstream handle, CUstreamCaptureMode mode)
                API(
    CUstream stream = resolve(handle);
    const uint64_t id = ++last_id;
    stream->capture = &(captures[id] = {id, stream->context, mode, std::this_thread::get_id(),
                                        new CUgraph_st, stream, {stream}}))

                                     INDIRECT(cuStreamEndCapture, CUstream stream, CUgraph* graph)
                                         API(end_capture(resolve(stream), graph))

                                             // Takes the first of those pointers back from whoever
                                             // has replaced it, or gives it to them again.
                                             void sim_hide_captures([[maybe_unused]] bool hide) {
#if defined(__x86_64__) && !defined(SIM_CUDA_12_2)
    static void* const theirs = cuStreamBeginCapture_v2_pointer;
    cuStreamBeginCapture_v2_pointer = hide ? (void*)cuStreamBeginCapture_v2_body : theirs;
#endif
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status)
    API(capture_of(stream, status))

            CUresult
        cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id,
                                  CUgraph* graph, const CUgraphNode** leaves, size_t* count)
            API(
    CaptureSession* capture = capture_of(stream, status);
    if (capture && id) *id = capture->id;
    if (capture && leaves) *leaves = resolve(stream)->leaves.data();
    if (capture && count) *count = resolve(stream)->leaves.size();
    if (capture && graph) *graph = capture->graph)
#ifndef SIM_CUDA_12_2
                               CUresult
                           cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus* status,
                                                  cuuint64_t* id, CUgraph* graph,
                                                  const CUgraphNode** leaves,
                                                  const CUgraphEdgeData**, size_t* count) {
    return cuStreamGetCaptureInfo_v2(stream, status, id, graph, leaves, count);
}
#endif

CUresult cuGraphInstantiate(CUgraphExec* made, CUgraph graph, unsigned long long)
    API(
    *made = new CUgraphExec_st{*graph})

            CUresult
        cuGraphLaunch(CUgraphExec graph, CUstream handle) API(
    CUstream stream = resolve(handle);
    for (const Work& work : graph->work) enqueue(stream, work);
    // A launch keeps the user objects until it completes, and the driver has seen it do so.
    enqueue(stream, {{}, [retained = graph->retained, done = stream->clock] { return observe(done); }}))

                            CUresult
                      cuGraphGetNodes(CUgraph graph, CUgraphNode* nodes, size_t* count)
                          API(
    *count = graph->nodes.size();
    for (size_t index = 0; nodes && index < *count; ++index) nodes[index] = &graph->nodes[*count - 1 - index])

                                            CUresult
                                        cuGraphNodeGetDependencies(
                                            CUgraphNode node,
                                            CUgraphNode* after,
                                            CUgraphEdgeData*, size_t* count)
                                            API(
    *count = node->after.size();
    if (after) std::copy(node->after.begin(), node->after.end(), after))

                                                                     CUresult
                                                               cuGraphNodeGetType(
                                                                   CUgraphNode node,
                                                                   CUgraphNodeType*
                                                                       type)
                                                                   API(*type = node->type)

                                                                           CUresult
                                                                       cuGraphBatchMemOpNodeGetParams(
                                                                           CUgraphNode node,
                                                                           CUDA_BATCH_MEM_OP_NODE_PARAMS*
                                                                               batch)
                                                                           API(
    *batch = {current_context(), unsigned(node->operations.size()), node->operations.data(), 0})

                                                                                                           CUresult
                                                                                                       cuGraphDestroy(
                                                                                                           CUgraph
                                                                                                               graph)
                                                                                                           API(delete graph)
                                                                                                               CUresult
                                                                                                       cuGraphExecDestroy(
                                                                                                           CUgraphExec
                                                                                                               graph)
                                                                                                           API(delete graph)

                                                                                                       // The destructor runs under the simulation's lock, so one that calls CUDA deadlocks.
                                                                                                       CUresult
                                                                                                       cuUserObjectCreate(
                                                                                                           CUuserObject*
                                                                                                               object,
                                                                                                           void*
                                                                                                               argument,
                                                                                                           CUhostFn
                                                                                                               destroy,
                                                                                                           unsigned,
                                                                                                           unsigned)
                                                                                                           API(
    *object = new CUuserObject_st{std::shared_ptr<void>(argument, destroy)})

                                                                                                                       CUresult
                                                                                                                   cuUserObjectRelease(
                                                                                                                       CUuserObject
                                                                                                                           object,
                                                                                                                       unsigned)
                                                                                                                       API(delete object)

                                                                                                                           CUresult
                                                                                                                   cuGraphRetainUserObject(
                                                                                                                       CUgraph
                                                                                                                           graph,
                                                                                                                       CUuserObject
                                                                                                                           object,
                                                                                                                       unsigned,
                                                                                                                       unsigned
                                                                                                                           flags)
                                                                                                                       API(
    graph->retained.push_back(object->share);
    if (flags & CU_GRAPH_USER_OBJECT_MOVE) delete object)
}
