#include "core/cuda/stream.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <unordered_map>

#include "core/cuda/exclusion.h"

namespace interop {
namespace {

std::mutex tied_mutex;
// Weak: a stream takes itself out before its handle can die.
auto& tied_streams = *new std::unordered_map<CUstream, Stream*>;

bool is_capturing(CUstream handle) {
    CUstreamCaptureStatus status;
    CUresult result = driver.cuStreamIsCapturing(handle, &status);
    if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) return true;
    check(result, "cuStreamIsCapturing");
    return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

Stream* retain_tied(CUstream handle) {
    auto found = tied_streams.find(handle);
    bool usable = found != tied_streams.end() && found->second->context.alive();
    return usable && found->second->try_retain() ? found->second : nullptr;
}

}  // namespace

Ref<Stream> Stream::enrol(Context& context, CUstream handle, Tie tie, Foreign keeper) {
    Lock lock(tied_mutex);
    Stream* stream = retain_tied(handle);
    if (!stream) {
        stream = new Stream(context, handle, tie);
        tied_streams[handle] = stream;
        stream->keeper_ = std::move(keeper);
    }
    return Ref<Stream>::adopt(stream);
}

Ref<Stream> Stream::create(Context& context) {
    ContextScope scope(context);
    RelaxedCapture relaxed;
    CUstream handle = nullptr;
    {
        const NoNewCapture pass;
        Lock lock(context.spares_mutex_);
        auto& spares = context.spare_streams_;
        if (pass && !spares.empty() && !is_capturing(spares[0]) &&
            driver.cuStreamQuery(spares[0]) == CUDA_SUCCESS) {
            handle = spares[0];
            spares.erase(spares.begin());
        }
    }
    const bool recycled = handle != nullptr;
    // Now and then the driver makes room for more streams, and waits for the device to do so.
    if (!recycled) CU_BLOCKING(cuStreamCreate, &handle, CU_STREAM_NON_BLOCKING);
    Ref<Stream> stream = enrol(context, handle, Tie::owned, {});
    stream->recycle_ = recycled;
    return stream;
}

Ref<Stream> Stream::create_blocking(Context& context) {
    ContextScope scope(context);
    RelaxedCapture relaxed;
    CUstream handle;
    CU_BLOCKING(cuStreamCreate, &handle, CU_STREAM_DEFAULT);
    return enrol(context, handle, Tie::owned, {});
}

Ref<Stream> Stream::without_keeper(CUstream handle, Context* context) {
    if (!handle || handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD) {
        Context& where = context ? *context : Context::on(-1);
        if (handle != CU_STREAM_PER_THREAD) return where.legacy;
        where.legacy->require_usable();
        return borrow(handle, where);
    }
    load_driver();
    Lock lock(tied_mutex);
    return Ref<Stream>::adopt(retain_tied(handle));
}

Ref<Stream> Stream::tie(CUstream handle, Foreign keeper) {
    return enrol(context_of(handle), handle, Tie::held, std::move(keeper));
}

Ref<Stream> Stream::borrow(CUstream handle, Context& context) {
    auto stream = Ref<Stream>::adopt(new Stream(context, handle, Tie::none));
    ContextScope scope(context);
    // Asking a capturing stream for its id invalidates the capture.
    if (!is_capturing(handle)) {
        RelaxedCapture relaxed;
        CU(cuStreamGetId, handle, &stream->id_);
    }
    return stream;
}

Context& Stream::context_of(CUstream handle) {
    static const uintptr_t page = sysconf(_SC_PAGESIZE);
    const auto address = reinterpret_cast<uintptr_t>(handle);
    unsigned char resident;
    if (address % alignof(void*) ||
        (mincore(reinterpret_cast<void*>(address & ~(page - 1)), 1, &resident) &&
         errno == ENOMEM)) {
        fail(address, " is not a CUDA stream handle");
    }
    load_driver();
    CUcontext context;
    const CUresult status = driver.cuStreamGetCtx(handle, &context);
    // Drivers before CUDA 13 refuse a green context's stream.
    if (status == CUDA_ERROR_NOT_SUPPORTED && driver.cuStreamGetGreenCtx) {
        CUgreenCtx green;
        CU(cuStreamGetGreenCtx, handle, &green);
        CU(cuCtxFromGreenCtx, &context, green);
    } else {
        check(status, "cuStreamGetCtx");
    }
    return Context::of(context);
}

bool Stream::any_tied_is_capturing(Context& context) {
    ContextScope scope(context);
    Lock lock(tied_mutex);
    for (auto& [handle, stream] : tied_streams) {
        if (&stream->context.whole == &context.whole && stream->context.alive() &&
            is_capturing(handle))
            return true;
    }
    return is_capturing(CU_STREAM_LEGACY);
}

void Stream::require_usable() const {
    if (context.alive()) return;
    load_driver();
    throw CudaError(CUDA_ERROR_CONTEXT_IS_DESTROYED,
                    "the CUDA context of this stream or buffer has been destroyed or reset");
}

Capture Stream::capture() const {
    const ContextScope scope = scope_for_handle();
    if (!is_capturing(handle)) return {};
    if (handle == CU_STREAM_LEGACY) return {Capture::blocked};
    Capture capture;
    CUstreamCaptureStatus status;
    CU(cuStreamGetCaptureInfo_v2, handle, &status, &capture.id, &capture.graph, nullptr, nullptr);
    if (status == CU_STREAM_CAPTURE_STATUS_NONE) return {};
    if (status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return {Capture::blocked};
    capture.state = Capture::active;
    return capture;
}

void Stream::record(const Event& event) const {
    const ContextScope scope = scope_for_handle();
    CU(cuEventRecord, event.handle, handle);
}

void Stream::wait(const Event& event) const {
    const ContextScope scope = scope_for_handle();
    CU(cuStreamWaitEvent, handle, event.handle, 0);
}

void Stream::wait(const Stream& other) const {
    if (same_as(other)) return;
    Event event(other.context);
    other.record(event);
    wait(event);
}

void Stream::give_to_graph(const Capture& capture, void* object, CUhostFn drop) const {
    CUuserObject share = nullptr;
    try {
        ContextScope scope(context);
        CU(cuUserObjectCreate, &share, object, drop, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
        CU(cuGraphRetainUserObject, capture.graph, share, 1, CU_GRAPH_USER_OBJECT_MOVE);
    } catch (...) {
        if (share) {
            driver.cuUserObjectRelease(share, 1);
        } else {
            drop(object);
        }
        throw;
    }
}

bool Stream::is_idle() const {
    const ContextScope scope = scope_for_handle();
    RelaxedCapture relaxed;
    const CUresult status = driver.cuStreamQuery(handle);
    if (status != CUDA_ERROR_NOT_READY) check(status, "cuStreamQuery");
    return status == CUDA_SUCCESS;
}

void Stream::sync() const {
    if (capture()) fail<std::runtime_error>("cannot wait for a stream during a graph capture");
    ContextScope scope(context);
    RelaxedCapture relaxed;
    CU_BLOCKING(cuStreamSynchronize, handle);
}

bool Stream::sync_unless_capturing() const {
    const Event event(context);
    {
        const NoNewCapture pass(NoNewCapture::or_wait);
        if (capture()) return false;
        record(event);
    }
    event.wait_on_host();
    return true;
}

[[gnu::noinline]] void Stream::last_share_gone() noexcept {
    if (forked || exiting) return;
    if (tied()) {
        Lock lock(tied_mutex);
        auto found = tied_streams.find(handle);
        if (found != tied_streams.end() && found->second == this) tied_streams.erase(found);
    }
    try {
        if (tie_ == Tie::owned && context.alive()) {
            if (recycle_ || capture()) {
                Lock lock(context.spares_mutex_);
                context.spare_streams_.push_back(handle);
            } else {
                ContextScope scope(context);
                RelaxedCapture relaxed;
                CU(cuStreamDestroy, handle);
            }
        }
    } catch (const std::exception& error) {
        report_failure(text("a stream was leaked: ", error.what()));
    }
    if (Counted* const kept = ledger) kept->drop();
    delete this;
}

}  // namespace interop
