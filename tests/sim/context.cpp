// Devices and contexts.
#include <cstring>

#include "state.h"

using namespace sim;

namespace {

CUcontext const primaries[devices] = {new CUctx_st{0}, new CUctx_st{1}};
// Plain data, so that it still works while a thread is ending.
thread_local CUcontext stack[32];
thread_local int depth = 0;

int checked(CUdevice device) {
    if (device < 0 || device >= devices) throw CUDA_ERROR_INVALID_DEVICE;
    return device;
}

CUcontext start(CUcontext context) {
    context->alive = true;
    context->id = ++last_id;
    context->legacy = new_stream(context, true);
    return context;
}

void stop(CUcontext context) {
    wait_for(position(context));
    for (CUstream stream : context->streams) stream->dead = true;
    context->per_thread.clear();
    context->alive = false;
}

}  // namespace

CUcontext sim::current_context() {
    if (!depth) violate("no context is current", CUDA_ERROR_INVALID_CONTEXT);
    if (!stack[depth - 1]->alive) violate("the current context is destroyed", CUDA_ERROR_CONTEXT_IS_DESTROYED);
    return stack[depth - 1];
}

extern "C" {

CUresult cuDeviceGetCount(int* count) API(*count = devices)
CUresult cuDeviceGet(CUdevice* device, int ordinal) API(*device = checked(ordinal))
CUresult cuDeviceTotalMem(size_t* bytes, CUdevice device) API(checked(device); *bytes = device_bytes)
CUresult cuDeviceGetName(char* name, int size, CUdevice) API(std::strncpy(name, "Simulated GPU", size))
CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) API(*uuid = {}; uuid->bytes[0] = char(device))

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) API(
    *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 9
             : attribute == CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED ? !has("NO_POOLS") : 0)

CUresult cuDeviceCanAccessPeer(int* can, CUdevice from, CUdevice to) API(
    *can = checked(from) != checked(to) && !has("NO_PEERS"))

CUresult cuGreenCtxCreate(CUgreenCtx* green, CUdevResourceDesc, CUdevice device, unsigned) API(
    CUcontext made = start(new CUctx_st{checked(device)});
    (made->primary = primaries[device])->greens.insert(made);
    *green = reinterpret_cast<CUgreenCtx>(made))

CUresult cuCtxFromGreenCtx(CUcontext* context, CUgreenCtx green) API(*context = reinterpret_cast<CUcontext>(green))

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) API(
    *context = primaries[checked(device)];
    ++(*context)->retains;
    if (!(*context)->alive) start(*context))

CUresult cuDevicePrimaryCtxRelease(CUdevice device) API(
    if (!--primaries[checked(device)]->retains) stop(primaries[device]))

CUresult cuDevicePrimaryCtxReset(CUdevice device) API(stop(primaries[checked(device)]))

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) API(
    *flags = 0;
    *active = primaries[checked(device)]->alive)

CUresult cuCtxCreate(CUcontext* context, CUctxCreateParams*, unsigned, CUdevice device) API(
    stack[depth++] = *context = start(new CUctx_st{checked(device)}))

CUresult cuCtxDestroy(CUcontext context) API(
    stop(context);
    if (depth && stack[depth - 1] == context) --depth)

CUresult cuCtxGetCurrent(CUcontext* context) API(*context = depth ? stack[depth - 1] : nullptr)

CUresult cuCtxSetCurrent(CUcontext context) API(
    if (depth) --depth;
    if (context) stack[depth++] = context)

CUresult cuCtxPushCurrent(CUcontext context) API(
    if (!context->alive) violate("the context is destroyed", CUDA_ERROR_CONTEXT_IS_DESTROYED);
    if (depth == 32) violate("contexts are pushed and never popped", CUDA_ERROR_INVALID_VALUE);
    stack[depth++] = context)

CUresult cuCtxPopCurrent(CUcontext* context) API(
    if (!depth) violate("no context to pop", CUDA_ERROR_INVALID_CONTEXT);
    --depth;
    if (context) *context = stack[depth])

CUresult cuCtxGetDevice(CUdevice* device) API(*device = current_context()->device)

CUresult cuCtxGetId(CUcontext context, unsigned long long* id) API(
    if (!context) context = current_context();
    if (!context->alive) throw CUDA_ERROR_CONTEXT_IS_DESTROYED;
    *id = context->id)

CUresult cuCtxSynchronize() API(
    whole_context_call(current_context());
    wait_for(position(current_context())))
}
