#include "core/cuda/context.h"

#include <unordered_map>

#include "core/cuda/stream.h"

namespace interop {
namespace {

std::recursive_mutex table_mutex;
auto& by_id = *new std::unordered_map<unsigned long long, Context*>;
auto& primaries = *new std::unordered_map<int, Context*>;

bool means_lost(CUresult status) {
    return status == CUDA_ERROR_CONTEXT_IS_DESTROYED || status == CUDA_ERROR_INVALID_CONTEXT ||
           status == CUDA_ERROR_DEINITIALIZED;
}

// Retains the primary context if `handle`, which is current, is that one or a green context of it.
// Returns it if so.
CUcontext retain_primary(CUcontext handle, int device) {
    unsigned flags;
    int active;
    CU(cuDevicePrimaryCtxGetState, device, &flags, &active);
    if (!active) return nullptr;
    CUcontext primary;
    CU(cuDevicePrimaryCtxRetain, &primary, device);
    if (primary == handle) return primary;
    CUgreenCtx green = nullptr;
    if (driver.cuStreamGetGreenCtx) CU(cuStreamGetGreenCtx, CU_STREAM_LEGACY, &green);
    if (green) return primary;
    CU(cuDevicePrimaryCtxRelease, device);
    return nullptr;
}

Context& primary_context(int device) {
    require_device(device);
    {
        const std::lock_guard lock(table_mutex);
        if (Context* known = primaries[device]; known && known->alive()) return *known;
    }
    CUcontext handle;
    CU_BLOCKING(cuDevicePrimaryCtxRetain, &handle, device);
    Context& context = Context::of(handle);
    const std::lock_guard lock(table_mutex);
    primaries[device] = &context;
    return context;
}

Stream& made_once(std::atomic<Stream*>& slot, Ref<Stream> (*create)(Context&), Context& context) {
    if (!slot) {
        Ref<Stream> made = create(context);
        if (Stream* none = nullptr; slot.compare_exchange_strong(none, made.get()))
            made.detach()->make_lasting();
    }
    return *slot;
}

}  // namespace

Context::Context(CUcontext handle, CUcontext primary, unsigned long long id, int device,
                 size_t device_bytes)
    : handle(handle),
      whole(primary && primary != handle ? of(primary) : *this),
      is_primary(primary == handle),
      id(id),
      device(device),
      device_bytes(device_bytes),
      legacy(new Stream(*this, CU_STREAM_LEGACY, Stream::Tie::held)),
      anyone(new Stream(*this, nullptr, Stream::Tie::none)),
      cai_readers(new Stream(*this, nullptr, Stream::Tie::none)) {
    for (Stream* stream : {legacy, anyone, cai_readers}) stream->make_immortal();
    legacy->make_lasting();
}

Context& Context::of(CUcontext handle) {
    unsigned long long id;
    CU(cuCtxGetId, handle, &id);
    static std::atomic<Context*> latest{nullptr};
    if (Context* known = latest.load(std::memory_order_acquire); known && known->id == id) {
        return *known;
    }
    const std::lock_guard lock(table_mutex);
    Context*& context = by_id[id];
    if (!context) {
        ContextScope scope(handle);
        CUdevice device;
        size_t bytes;
        CU(cuCtxGetDevice, &device);
        CU(cuDeviceTotalMem, &bytes, device);
        const CUcontext primary = retain_primary(handle, device);
        if (!first_device_bytes) first_device_bytes = bytes;
        context = new Context(handle, primary, id, device, bytes);
    }
    latest = context;
    return *context;
}

Context& Context::on(int device) {
    load_driver();
    CUcontext current;
    CU(cuCtxGetCurrent, &current);
    try {
        if (current) {
            Context& context = of(current);
            if (device < 0 || context.device == device) return context;
        }
    } catch (const CudaError& error) {
        if (!means_lost(static_cast<CUresult>(error.code))) throw;
    }
    return primary_context(device < 0 ? 0 : device);
}

bool Context::alive() const noexcept {
    if (lost_ || forked) return false;
    unsigned long long now = id;
    if (!means_lost(driver.cuCtxGetId(handle, &now)) && now == id) return true;
    lost_ = true;
    return false;
}

Stream& Context::quiet() { return made_once(quiet_, Stream::create, *this); }
Stream& Context::relay() { return made_once(relay_, Stream::create, *this); }
Stream& Context::bridge() { return made_once(bridge_, Stream::create_blocking, *this); }

ContextScope::ContextScope(CUcontext handle) {
    CUcontext current;
    CU(cuCtxGetCurrent, &current);
    pushed_ = current != handle;
    if (pushed_) CU(cuCtxPushCurrent, handle);
}

ContextScope::~ContextScope() {
    CUcontext popped;
    if (pushed_) driver.cuCtxPopCurrent(&popped);
}

Event::Event(Context& context) : context(context) {
    {
        Lock lock(context.spares_mutex_);
        if (!context.spare_events_.empty()) {
            handle = context.spare_events_.back();
            context.spare_events_.pop_back();
            return;
        }
    }
    ContextScope scope(context);
    CU(cuEventCreate, &handle, CU_EVENT_DISABLE_TIMING);
    ++events_created;
}

Event::~Event() {
    Lock lock(context.spares_mutex_);
    context.spare_events_.push_back(handle);
}

bool Event::done() const {
    ContextScope scope(context);
    RelaxedCapture relaxed;
    CUresult status = driver.cuEventQuery(handle);
    if (status != CUDA_ERROR_NOT_READY) check(status, "cuEventQuery");
    return status == CUDA_SUCCESS;
}

void Event::wait_on_host() const {
    ContextScope scope(context);
    RelaxedCapture relaxed;
    CU_BLOCKING(cuEventSynchronize, handle);
}

}  // namespace interop
