// The CUDA driver, loaded on first use.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "core/base/error.h"

namespace interop {

// cuda.h maps some of these names to versioned symbols. All of those exist in CUDA 12.2.
// clang-format off
#define INTEROP_DRIVER_CALLS(X) \
    X(cuInit) X(cuGetErrorName) X(cuGetErrorString) X(cuDeviceGetCount) X(cuDeviceTotalMem) \
    X(cuDevicePrimaryCtxRetain) X(cuDevicePrimaryCtxRelease) X(cuDevicePrimaryCtxGetState) \
    X(cuCtxGetCurrent) X(cuCtxPushCurrent) X(cuCtxPopCurrent) X(cuCtxGetDevice) X(cuCtxGetId) \
    X(cuCtxSynchronize) X(cuStreamCreate) X(cuStreamDestroy) X(cuStreamGetCtx) X(cuStreamGetId) \
    X(cuStreamQuery) X(cuStreamSynchronize) X(cuStreamWaitEvent) X(cuStreamIsCapturing) \
    X(cuMemAlloc) X(cuThreadExchangeStreamCaptureMode) X(cuEventCreate) \
    X(cuEventRecord) X(cuEventQuery) X(cuEventSynchronize) X(cuPointerGetAttributes) \
    X(cuMemAllocFromPoolAsync) X(cuMemFreeAsync) X(cuMemPoolTrimTo) X(cuMemPoolGetAttribute) \
    X(cuMemHostAlloc) X(cuMemFreeHost) X(cuMemAllocManaged) X(cuMemFree) X(cuMemcpyAsync) \
    X(cuMemcpy2DAsync) X(cuMemsetD8Async) X(cuMemsetD16Async) X(cuMemsetD32Async) \
    X(cuMemsetD2D8Async) X(cuMemsetD2D16Async) X(cuMemsetD2D32Async) X(cuUserObjectCreate) \
    X(cuUserObjectRelease) X(cuGraphRetainUserObject) X(cuMemGetAllocationGranularity) \
    X(cuMemAddressReserve) X(cuMemAddressFree) X(cuMemCreate) X(cuMemRelease) X(cuMemMap) \
    X(cuMemUnmap) X(cuMemSetAccess) X(cuMemHostRegister) X(cuMemHostGetDevicePointer) \
    X(cuStreamWriteValue32) X(cuStreamWaitValue32) X(cuPointerGetAttribute) \
    X(cuModuleLoadData) X(cuModuleGetFunction) X(cuLaunchKernel) \
    X(cuMemcpyPeerAsync) X(cuMemcpy3DPeerAsync) X(cuDeviceCanAccessPeer) X(cuMemGetInfo) \
    X(cuLaunchHostFunc)
// These are null in older drivers.
#define INTEROP_NEWER_CALLS(X) X(cuCtxRecordEvent) X(cuStreamGetGreenCtx) X(cuCtxFromGreenCtx)
// clang-format on

struct Driver {
#define INTEROP_DECLARE(name) decltype(&::name) name;
    INTEROP_DRIVER_CALLS(INTEROP_DECLARE)
    INTEROP_NEWER_CALLS(INTEROP_DECLARE)
#undef INTEROP_DECLARE
    // Every driver has this version, though cuda.h no longer declares it.
    CUresult (*cuStreamGetCaptureInfo_v2)(CUstream, CUstreamCaptureStatus*, cuuint64_t*, CUgraph*,
                                          const CUgraphNode**, size_t*);
};

// Filled by load_driver(). Whoever has a Context may use it.
inline Driver driver;

// Throws a CudaError that says why, if there is no usable GPU.
void load_driver();
// Returns `device`, if there is such a GPU.
int require_device(int device);
// Zero if there is no usable GPU.
int device_count() noexcept;
// Why a GPU that the machine has cannot be used. Empty if it can, or there is none, or it is
// hidden.
std::string why_gpu_is_unusable();
// Whether something in the process has already started CUDA. Never starts it.
bool cuda_is_running() noexcept;

[[noreturn]] void driver_failed(CUresult status, const char* call);

inline void check(CUresult status, const char* call) {
    if (status != CUDA_SUCCESS) driver_failed(status, call);
}

#define CU(name, ...) ::interop::check(::interop::driver.name(__VA_ARGS__), #name)
#define CU_BLOCKING(name, ...)                                                                 \
    ::interop::check(::interop::blocking([&] { return ::interop::driver.name(__VA_ARGS__); }), \
                     #name)

inline CUdeviceptr device_address(const void* pointer) {
    return reinterpret_cast<uintptr_t>(pointer);
}

// Queries, frees and allocations invalidate any global-mode capture in the process, even on
// unrelated streams, unless the calling thread is in relaxed mode.
class RelaxedCapture {
public:
    RelaxedCapture() { CU(cuThreadExchangeStreamCaptureMode, &mode_); }
    ~RelaxedCapture() { driver.cuThreadExchangeStreamCaptureMode(&mode_); }
    RelaxedCapture(const RelaxedCapture&) = delete;

private:
    CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

// The same for cleanup, which cannot throw, and may have no driver.
class RelaxedIfStarted {
public:
    RelaxedIfStarted() noexcept;
    ~RelaxedIfStarted();
    RelaxedIfStarted(const RelaxedIfStarted&) = delete;

private:
    CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
    bool exchanged_;
};

}  // namespace interop
