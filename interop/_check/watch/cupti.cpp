// Loads CUPTI, and passes the driver's calls to their handlers. Calls are matched by name, so one
// build serves every version of CUPTI.
#include <dlfcn.h>

#include <stdexcept>

#include "_check/host/host.h"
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
    if (is_inside || !Watched::is_on) return;
    const Route& route = routes[id];
    const auto* result = data->site ? static_cast<const CUresult*>(data->result) : nullptr;
    const int early = before | (is_provoking ? before_if_provoking : 0);
    const int now = !result ? early : *result == CUDA_SUCCESS ? after_success : after_failure;
    is_inside = true;
    try {
        if (!result) enter_driver();
        if (route.handler.when & now) {
            route.handler.run({result, route.name, data->context, route.per_thread},
                              static_cast<const char*>(data->parameters));
        }
    } catch (const std::exception& error) {
        note_fault("a call of " + *route.name + ", after " + error.what());
    }
    if (result) leave_driver();
    is_inside = false;
}

// Whether it may touch memory or order work. This goes by words, for the calls of later drivers.
bool matters(std::string_view name) {
    const auto has_any = [&](std::initializer_list<const char*> words) {
        return std::any_of(words.begin(), words.end(),
                           [&](const char* word) { return name.find(word) != name.npos; });
    };
    if (has_any({"cuGraph"}))
        return has_any({"NodeSetParams", "apResources"}) && has_any({"cuGraphExec", "cuGraphics"});
    // A prefetch moves pages, and changes no byte.
    if (has_any({"cuMemPrefetch", "cuStreamAttachMem", "Notification"})) return false;
    return has_any({"Memcpy", "Memset", "Launch", "Async", "Wait", "WriteValue", "Record",
                    "Synchronize", "MemOp", "cuIpcOpenEvent", "Recapture"});
}

// Returns the names of those that could not be enabled.
std::vector<std::string> enable_calls() {
    std::vector<std::string> refused;
    int refusal = 0;
    first_enabled = 0;
    Handlers handlers;
    for (const auto add : {add_order_handlers, add_context_handlers, add_counter_handlers,
                           add_host_function_handlers, add_memory_handlers, add_copy_handlers,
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
        refusal = call_cupti("cuptiEnableCallback", 1u, subscriber, driver_api, id);
        if (!refusal && !first_enabled) first_enabled = id;
        // A CUPTI that is newer than the driver knows of calls that no program can make.
        if (refusal && driver_symbol(full)) refused.push_back(full);
    }
    if (!first_enabled) require_success(refusal);
    return refused;
}

}  // namespace

void* driver_symbol(const char* symbol) {
    static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
    return driver ? dlsym(driver, symbol) : nullptr;
}

std::vector<std::string> subscribe(const std::string& library) {
    cupti = dlopen(library.c_str(), RTLD_NOW);
    if (!cupti) throw std::runtime_error(dlerror());
    require_success(
        call_cupti("cuptiSubscribe", &subscriber, on_call, static_cast<void*>(nullptr)));
    try {
        return enable_calls();
    } catch (...) {
        call_cupti("cuptiUnsubscribe", subscriber);
        throw;
    }
}

void unsubscribe() {
    if (is_still_subscribed()) call_cupti("cuptiUnsubscribe", subscriber);
}

bool is_for_cuda_12() {
    uint32_t version = 0;  // from CUDA 13 on it reads like 130000, and before that it was a count
    return !call_cupti("cuptiGetVersion", &version) && version < 130000;
}

bool is_still_subscribed() {
    uint32_t enabled = 0;
    return !call_cupti("cuptiGetCallbackState", &enabled, subscriber, driver_api, first_enabled) &&
           enabled;
}

}  // namespace check
