// Stands in for CUPTI, with its own header. A program says which calls it has made, through emit().
#include <cupti_callbacks.h>

#include <cstdlib>
#include <cstring>
#include <initializer_list>

namespace {

const char* const names[] = {"",
                             "cuMemAlloc_v2",
                             "cuMemFree_v2",
                             "cuMemsetD8Async",
                             "cuMemsetD8Async_ptsz",
                             "cuMemcpyDtoHAsync_v2",
                             "cuMemcpyDtoDAsync_v2",
                             "cuMemcpyHtoA_v2",
                             "cuEventRecord",
                             "cuEventQuery",
                             "cuStreamWaitEvent",
                             "cuStreamSynchronize"};
constexpr unsigned count = sizeof names / sizeof *names;
bool enabled[count];
CUpti_CallbackFunc callback;

}  // namespace

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle*, CUpti_CallbackFunc function, void*) {
    if (std::getenv("SIM_PROFILER")) return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
    callback = function;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiGetCallbackName(CUpti_CallbackDomain domain, uint32_t id, const char** name) {
    if (domain != CUPTI_CB_DOMAIN_DRIVER_API || id >= count) return CUPTI_ERROR_INVALID_PARAMETER;
    *name = names[id];
    return CUPTI_SUCCESS;
}

CUptiResult cuptiEnableCallback(uint32_t on, CUpti_SubscriberHandle, CUpti_CallbackDomain,
                                CUpti_CallbackId id) {
    enabled[id] = on;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiGetCallbackState(uint32_t* on, CUpti_SubscriberHandle, CUpti_CallbackDomain,
                                  CUpti_CallbackId id) {
    *on = enabled[id] && callback;
    return CUPTI_SUCCESS;
}

extern "C" void take_over() { callback = nullptr; }

extern "C" void emit(const char* name, const void* parameters, CUresult result, CUcontext context) {
    for (unsigned id = 0; id < count; ++id) {
        if (std::strcmp(name, names[id]) || !enabled[id] || !callback) continue;
        for (const auto site : {CUPTI_API_ENTER, CUPTI_API_EXIT}) {
            const CUpti_CallbackData data{site,    name, parameters, &result, nullptr,
                                          context, 0,    nullptr,    0};
            callback(nullptr, CUPTI_CB_DOMAIN_DRIVER_API, id, &data);
        }
    }
}
