#include "core/cuda/driver.h"

#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>

#include "core/base/tasks.h"
#include "core/cuda/capture_hooks.h"

namespace interop {
namespace {

constexpr const char* library_name = "libcuda.so.1";

constexpr const char* forked_message =
    "CUDA cannot be used in a process forked after it started. "
    "Use multiprocessing's 'spawn' start method";

struct Loaded {
    int devices = 0;
    CUresult status = CUDA_ERROR_NO_DEVICE;
    std::string problem;
};

std::atomic<bool> started{false};

std::string describe(CUresult status) {
    const char *name = nullptr, *meaning = nullptr;
    driver.cuGetErrorName(status, &name);
    driver.cuGetErrorString(status, &meaning);
    return name && meaning ? text(name, " (", meaning, ")") : text("CUDA error ", status);
}

#ifdef INTEROP_FOR_COMPUTE_SANITIZER
// compute-sanitizer (2025.3) learns no order from a successful cuEventQuery, nor from
// cuCtxRecordEvent, and so reports races after both. Each gets a wait that it does understand.
void show_ordering_to_sanitizer(void* library) {
    static const Driver real = driver;
    static const auto wait_for_context =
        reinterpret_cast<CUresult (*)()>(dlsym(library, "cuCtxSynchronize"));
    driver.cuEventQuery = [](CUevent event) {
        const CUresult status = real.cuEventQuery(event);
        return status == CUDA_SUCCESS ? real.cuEventSynchronize(event) : status;
    };
    driver.cuCtxRecordEvent = [](CUcontext context, CUevent event) {
        const CUresult status = wait_for_context();
        return status == CUDA_SUCCESS ? real.cuCtxRecordEvent(context, event) : status;
    };
}
#endif

Loaded load() {
    void* library = dlopen(library_name, RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        return {0, CUDA_ERROR_NO_DEVICE,
                text("the NVIDIA driver could not be loaded (", dlerror(),
                     "). Install it, or use interop.HostMemoryResource()")};
    }
    const char* missing = nullptr;
#define INTEROP_STRING(symbol) #symbol
#define INTEROP_RESOLVE(name)                                                                    \
    driver.name = reinterpret_cast<decltype(driver.name)>(dlsym(library, INTEROP_STRING(name))); \
    if (!driver.name) missing = INTEROP_STRING(name);
    INTEROP_NEWER_CALLS(INTEROP_RESOLVE)
    missing = nullptr;
    INTEROP_DRIVER_CALLS(INTEROP_RESOLVE)
    INTEROP_RESOLVE(cuStreamGetCaptureInfo_v2)
    if (missing) {
        return {0, CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER,
                text("the NVIDIA driver is too old (it has no ", missing,
                     "). Upgrade to driver 535 (CUDA 12.2) or newer")};
    }
#ifdef INTEROP_FOR_COMPUTE_SANITIZER
    show_ordering_to_sanitizer(library);
#endif
    int devices = 0;
    CUresult status = driver.cuInit(0);
    if (status == CUDA_SUCCESS) status = driver.cuDeviceGetCount(&devices);
    if (status == CUDA_SUCCESS && !devices) status = CUDA_ERROR_NO_DEVICE;
    if (status == CUDA_ERROR_NOT_INITIALIZED) return {0, status, forked_message};
    if (status != CUDA_SUCCESS) {
        return {0, status,
                text("the driver reports ", describe(status),
                     ". Check nvidia-smi and CUDA_VISIBLE_DEVICES")};
    }
    pthread_atfork(nullptr, nullptr, [] {
        forked = true;
        tasks.take_oldest_first();  // the parent's: the owners that they drop would call CUDA
    });
    hook_captures(library);
    started = true;
    return {devices, CUDA_SUCCESS, ""};
}

const Loaded& loaded() {
    static const Loaded* once = new Loaded(load());
    return *once;
}

// dlopen(RTLD_NOLOAD) searches the disk when it fails, so look in the loader's list instead, and
// only when that list has grown.
bool library_is_mapped() {
    static std::atomic<unsigned long long> searched_at{0};
    unsigned long long loads = 0;
    int found = dl_iterate_phdr(
        [](dl_phdr_info* info, size_t, void* out) {
            *static_cast<unsigned long long*>(out) = info->dlpi_adds;
            if (info->dlpi_adds == searched_at) return -1;
            return std::strstr(info->dlpi_name, "/libcuda.so") ? 1 : 0;
        },
        &loads);
    if (!found) searched_at = loads;
    return found > 0;
}

}  // namespace

void load_driver() {
    if (started && !forked) return;
    if (forked) throw CudaError(CUDA_ERROR_NOT_INITIALIZED, forked_message);
    if (!loaded().devices) throw CudaError(loaded().status, "no usable GPU: " + loaded().problem);
}

int require_device(int device) {
    load_driver();
    if (device >= device_count())
        fail("there is no GPU ", device, ": this process sees ", device_count());
    return device;
}

int device_count() noexcept { return forked ? 0 : loaded().devices; }

std::string why_gpu_is_unusable() {
    if (forked) return forked_message;
    const Loaded& found = loaded();
    const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
    if (visible && (!*visible || *visible == '-')) return "";
    const bool may_have_none =
        found.status == CUDA_ERROR_NO_DEVICE || found.status == CUDA_ERROR_STUB_LIBRARY;
    return may_have_none && access("/dev/nvidiactl", F_OK) ? "" : found.problem;
}

bool cuda_is_running() noexcept {
    if (started) return !forked;
    static std::atomic<decltype(&cuCtxGetCurrent)> probe{nullptr};
    if (!probe) {
        void* library =
            library_is_mapped() ? dlopen(library_name, RTLD_NOW | RTLD_NOLOAD) : nullptr;
        if (!library) return false;
        probe = reinterpret_cast<decltype(&cuCtxGetCurrent)>(dlsym(library, "cuCtxGetCurrent"));
    }
    CUcontext current;
    return probe && probe.load()(&current) == CUDA_SUCCESS && device_count() > 0;
}

RelaxedIfStarted::RelaxedIfStarted() noexcept
    : exchanged_(started && !forked &&
                 driver.cuThreadExchangeStreamCaptureMode(&mode_) == CUDA_SUCCESS) {}

RelaxedIfStarted::~RelaxedIfStarted() {
    if (exchanged_ && !forked) driver.cuThreadExchangeStreamCaptureMode(&mode_);
}

void driver_failed(CUresult status, const char* call) {
    std::string message = text(call, " failed with ", describe(status));
    if (status == CUDA_ERROR_OUT_OF_MEMORY) throw OutOfMemory(message);
    throw CudaError(status, message);
}

}  // namespace interop
