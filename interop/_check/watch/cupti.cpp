// Loads CUPTI, and passes the driver's calls to their handlers. Calls are matched by name, so one
// build serves every version of CUPTI.
#include <dlfcn.h>

#include <stdexcept>

#include "_check/watch/calls.h"

namespace check {
namespace {

// The part of cupti_callbacks.h that we use. tests/sim/cupti is built with the real one.
struct CallbackData {
    int site;  // 0 before the call, 1 after
    const char* function_name;
    const void* parameters;
    void* result;
    const char* symbol_name;
    CUcontext context;
};
constexpr int driver_api = 1, has_other_subscriber = 39;
constexpr uint32_t max_calls = 2048;

struct Route {
    Handler handler;
    Name name;
    bool per_thread;
};

void *cupti = nullptr, *subscriber = nullptr;
auto& routes = *new std::vector<Route>(max_calls);
uint32_t first_enabled = 0;

template <class... Arguments>
int call_cupti(const char* name, Arguments... arguments) {
    void* function = dlsym(cupti, name);
    if (!function) throw std::runtime_error(std::string("it has no ") + name);
    return reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
}

void require_success(int status) {
    if (!status) return;
    if (status == has_other_subscriber)
        throw std::runtime_error("a profiler already has it, and it serves one at a time");
    const char* name = "an unknown error";
    call_cupti("cuptiGetResultString", status, &name);
    throw std::runtime_error(std::string("it reports ") + name);
}

void on_call(void*, int, uint32_t id, const CallbackData* data) noexcept {
    static thread_local bool is_inside = false;
    const Route& route = routes[id];
    const auto* result = data->site ? static_cast<const CUresult*>(data->result) : nullptr;
    if (!(route.handler.when & (result ? after_success : before))) return;
    if ((result && *result != CUDA_SUCCESS) || is_inside || !Watched::is_on) return;
    is_inside = true;
    try {
        route.handler.run({result, route.name, data->context, route.per_thread},
                          static_cast<const char*>(data->parameters));
    } catch (const std::exception& error) {
        note_unseen("a call of " + *route.name + ", after " + error.what());
    }
    is_inside = false;
}

// Calls that touch memory or order work, whether or not we know them.
bool matters(std::string_view name) {
    for (const char* start : {"cuMemcpy", "cuMemset", "cuLaunch", "cuStreamBatchMemOp",
                              "cuWaitExternal", "cuGreenCtxWait", "cuGreenCtxRecord"}) {
        if (name.rfind(start, 0) == 0) return true;
    }
    return false;
}

void enable_calls() {
    Handlers handlers;
    for (const auto add : {add_order_handlers, add_memory_handlers, add_copy_handlers,
                           add_kernel_handlers, add_graph_handlers})
        add(handlers);
    const Handler unknown{after_success, [](const Call& call, const char*) {
                              note_unseen("the work of " + *call.name);
                          }};
    for (uint32_t id = 1; id < max_calls; ++id) {
        const char* full = nullptr;
        if (call_cupti("cuptiGetCallbackName", driver_api, id, &full) || !full) continue;
        std::string name = full;
        const size_t suffix = std::min(name.find("_ptsz"), name.find("_ptds"));
        if (suffix != name.npos) name.erase(suffix, 5);
        const auto found = handlers.find(name);
        if (found == handlers.end() && !matters(name)) continue;
        routes[id] = {found == handlers.end() ? unknown : found->second,
                      intern(name.substr(0, name.find("_v"))), suffix != name.npos};
        require_success(call_cupti("cuptiEnableCallback", 1u, subscriber, driver_api, id));
        if (!first_enabled) first_enabled = id;
    }
}

}  // namespace

void* driver_symbol(const char* symbol) {
    static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
    return driver ? dlsym(driver, symbol) : nullptr;
}

void subscribe(const std::string& library) {
    cupti = dlopen(library.c_str(), RTLD_NOW);
    if (!cupti) throw std::runtime_error(dlerror());
    require_success(
        call_cupti("cuptiSubscribe", &subscriber, on_call, static_cast<void*>(nullptr)));
    try {
        enable_calls();
    } catch (...) {
        call_cupti("cuptiUnsubscribe", subscriber);
        throw;
    }
}

bool is_still_subscribed() {
    uint32_t enabled = 0;
    return !call_cupti("cuptiGetCallbackState", &enabled, subscriber, driver_api, first_enabled) &&
           enabled;
}

}  // namespace check
