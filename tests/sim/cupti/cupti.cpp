// Stands in for CUPTI, with its own headers. It is also the libcuda.so.1 of a checked program: it
// passes each call on to the simulated driver, and tells its subscriber before and after.
#include <cupti_callbacks.h>
#include <cupti_version.h>
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>

namespace {

// support/cupti.py writes these two files from the headers.
const char* const names[] = {
#include "names.inc"
    "cuMemcpyOfALaterDriver"};
constexpr unsigned count = sizeof names / sizeof *names;
bool enabled[count];
CUpti_CallbackFunc callback;
uintptr_t subscriptions;

void* simulated(const char* name) {
    static void* const driver = dlopen("libsimulated.so", RTLD_NOW | RTLD_NOLOAD);
    return dlsym(driver, name);
}

void tell(unsigned id, CUpti_ApiCallbackSite site, const void* parameters, CUresult* result) {
    if (!enabled[id] || !callback) return;
    static const auto get_context = reinterpret_cast<decltype(&cuCtxGetCurrent)>(simulated("cuCtxGetCurrent"));
    CUcontext context = nullptr;
    get_context(&context);
    const CUpti_CallbackData data{site, names[id], parameters, result, nullptr, context, 0, nullptr, 0};
    callback(nullptr, CUPTI_CB_DOMAIN_DRIVER_API, id, &data);
}

// A call that the simulation lacks succeeds, and does nothing.
template <unsigned id, class Parameters, class... Arguments>
CUresult traced(Arguments... arguments) {
    static const auto real = reinterpret_cast<CUresult (*)(Arguments...)>(simulated(names[id]));
    const Parameters parameters{arguments...};
    CUresult result = CUDA_SUCCESS;
    // As seen on an H200: a call that is turned off while a thread is in it is never told of again
    // on that thread.
    static thread_local bool is_lost = false;
    const bool was_on = enabled[id] && callback;
    if (!is_lost) tell(id, CUPTI_API_ENTER, &parameters, &result);
    if (real) result = real(arguments...);
    is_lost |= was_on && callback && !enabled[id];
    if (!is_lost) tell(id, CUPTI_API_EXIT, &parameters, &result);
    return result;
}

}  // namespace

#define TRACE(id, name, members, signature, ...)                \
    extern "C" CUresult name signature {                        \
        struct Parameters { members };                          \
        return traced<id, Parameters>(__VA_ARGS__);             \
    }
#include "calls.inc"

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle* handle, CUpti_CallbackFunc function, void*) {
    if (std::getenv("SIM_PROFILER") || callback) return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
    callback = function;
    *handle = reinterpret_cast<CUpti_SubscriberHandle>(++subscriptions);
    return CUPTI_SUCCESS;
}

CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle) {
    callback = nullptr;
    std::memset(enabled, 0, sizeof enabled);
    return CUPTI_SUCCESS;
}

CUptiResult cuptiGetCallbackName(CUpti_CallbackDomain domain, uint32_t id, const char** name) {
    if (domain != CUPTI_CB_DOMAIN_DRIVER_API || id >= count) return CUPTI_ERROR_INVALID_PARAMETER;
    *name = names[id];
    return CUPTI_SUCCESS;
}

CUptiResult cuptiEnableCallback(uint32_t on, CUpti_SubscriberHandle, CUpti_CallbackDomain,
                                CUpti_CallbackId id) {
    // As CUPTI 13.5 does on a driver for CUDA 13.0, whose table ends sooner.
    const char* refused = std::getenv("SIM_REFUSED_CALL");
    if (id == count - 1 || (refused && !std::strcmp(names[id], refused)))
        return CUPTI_ERROR_INVALID_PARAMETER;
    enabled[id] = on;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiGetCallbackState(uint32_t* on, CUpti_SubscriberHandle, CUpti_CallbackDomain,
                                  CUpti_CallbackId id) {
    *on = enabled[id] && callback;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiGetVersion(uint32_t* version) {
    *version = std::getenv("SIM_CUPTI_12") ? 28 : CUPTI_API_VERSION;
    return CUPTI_SUCCESS;
}

extern "C" int count_subscriptions() { return subscriptions; }

extern "C" void take_over() { callback = nullptr; }

extern "C" bool is_watched(const char* name) {
    for (unsigned id = 0; id < count; ++id) {
        if (!std::strcmp(name, names[id])) return enabled[id];
    }
    return false;
}

// For a call that no client makes with the simulation.
extern "C" void emit(const char* name, const void* parameters) {
    CUresult result = CUDA_SUCCESS;
    for (unsigned id = 0; id < count; ++id) {
        if (std::strcmp(name, names[id])) continue;
        tell(id, CUPTI_API_ENTER, parameters, &result);
        tell(id, CUPTI_API_EXIT, parameters, &result);
    }
}
