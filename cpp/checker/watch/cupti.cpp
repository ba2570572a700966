// Loads CUPTI, and passes the driver's calls to their handlers. Calls are matched by name, so one
// build serves every version of CUPTI.
#include <dlfcn.h>

#include <stdexcept>

#include "checker/host/host.h"
#include "checker/watch/calls.h"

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
    const char* symbol;
};

void *cupti = nullptr, *subscriber = nullptr;
auto& routes = *new std::vector<Route>(max_calls);
uint32_t first_enabled = 0;
// Over subscribing, which another tool may do on any thread.
std::recursive_mutex subscription_mutex;
bool is_in_use = false;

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

void on_call(void*, int domain, uint32_t id, const CallbackData* data) noexcept {
    static thread_local bool is_inside = false;
    // torch's profiler may turn on more, through an old handle that has come to mean ours.
    if (domain != driver_api || id >= max_calls || !routes[id].name) return;
    if (data->site && !Watched::is_on) leave_driver();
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
                    "Synchronize", "MemOp", "Recapture"});
}

// Once, since other threads may be in the handlers from then on.
void make_routes() {
    Handlers handlers;
    for (const auto add : {add_order_handlers, add_context_handlers, add_counter_handlers,
                           add_host_function_handlers, add_memory_handlers, add_copy_handlers,
                           add_kernel_handlers, add_graph_handlers, add_sharing_handlers})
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
                      intern(name.substr(0, name.find("_v"))), suffix != name.npos, full};
    }
}

// Returns the names of those that could not be enabled.
std::vector<std::string> enable_calls(bool is_on) {
    std::vector<std::string> refused;
    int refusal = 0;
    first_enabled = 0;
    for (uint32_t id = 1; id < max_calls; ++id) {
        if (!routes[id].name) continue;
        refusal = call_cupti("cuptiEnableCallback", uint32_t(is_on), subscriber, driver_api, id);
        if (!refusal && !first_enabled) first_enabled = id;
        // A CUPTI that is newer than the driver knows of calls that no program can make.
        if (refusal && driver_symbol(routes[id].symbol)) refused.push_back(routes[id].symbol);
    }
    if (is_on && !first_enabled) require_success(refusal);
    return refused;
}

void unsubscribe() { call_cupti("cuptiUnsubscribe", std::exchange(subscriber, nullptr)); }

// The first version ignores the last argument.
using Subscribe = int(void** handle, void* callback, void* data, void* parameters);
Subscribe* original_subscribe[2];

template <int version>
int make_way_and_subscribe(void** handle, void* callback, void* data, void* parameters) {
    const std::lock_guard lock(subscription_mutex);
    if (subscriber && !is_in_use) {
        if (is_still_subscribed()) enable_calls(false);
        unsubscribe();
    }
    return original_subscribe[version](handle, callback, data, parameters);
}

void make_way_for_other_tools() {
    std::vector<Replacement> replacements;
    const auto add = [&](const char* symbol, Subscribe*& original, Subscribe* ours) {
        original = reinterpret_cast<Subscribe*>(dlsym(cupti, symbol));
        if (original)
            replacements.push_back(
                {symbol, reinterpret_cast<void*>(original), reinterpret_cast<void*>(ours)});
    };
    add("cuptiSubscribe", original_subscribe[0], make_way_and_subscribe<0>);
    add("cuptiSubscribe_v2", original_subscribe[1], make_way_and_subscribe<1>);
    replace_everywhere(replacements);
}

// torch's profiler stays subscribed after it has ended, though it records without that. We learn
// its handle by having it turn a callback off. Null if it has none.
void* subscriber_of_torch(const std::string& path) {
    using Enable = int(uint32_t, void*, int, uint32_t);
    static Enable* original = nullptr;
    static thread_local void** wanted = nullptr;
    const SharedObject library(path);
    void* (*singleton)(void** shared_pointer);
    bool (*disable)(void* self, int domain, uint32_t id);
    library.find(singleton, "_ZN9libkineto16CuptiCallbackApi9singletonEv");
    library.find(disable,
                 "_ZN9libkineto16CuptiCallbackApi15disableCallbackE20CUpti_CallbackDomainj");
    library.redirect<Enable>("cuptiEnableCallback", original,
                             [](uint32_t is_on, void* handle, int domain, uint32_t id) {
                                 if (!wanted) return original(is_on, handle, domain, id);
                                 *wanted = handle;
                                 return 0;
                             });
    // Some versions give a std::shared_ptr, and some a reference. On x86-64, this call suits both.
    void *shared_pointer[2] = {}, *handle = nullptr;
    void* const result = singleton(shared_pointer);
    wanted = &handle;
    disable(result == shared_pointer ? shared_pointer[0] : result, driver_api, 1);
    wanted = nullptr;
    return handle;
}

void subscribe(const std::string& library, const std::string& kineto) {
    cupti = dlopen(library.c_str(), RTLD_NOW);
    if (!cupti) throw std::runtime_error(dlerror());
    const auto ask = [] {
        void *handle = nullptr, *const none = nullptr;
        const int status = call_cupti("cuptiSubscribe", &handle, on_call, none);
        if (!status) subscriber = handle;
        return status;
    };
    int status = ask();
    if (status == has_other_subscriber && can_watch_host && !kineto.empty()) {
        void* const torchs = subscriber_of_torch(kineto);
        if (torchs && !call_cupti("cuptiUnsubscribe", torchs)) status = ask();
    }
    require_success(status);
    static std::once_flag once;
    std::call_once(once, [] { make_routes(), make_way_for_other_tools(); });
}

}  // namespace

void* driver_symbol(const char* symbol) {
    static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
    return driver ? dlsym(driver, symbol) : nullptr;
}

std::vector<std::string> start_callbacks(const std::string& library, const std::string& kineto) {
    const std::lock_guard lock(subscription_mutex);
    uint32_t is_on = 0;
    // Another tool may have shut CUPTI down.
    if (subscriber && call_cupti("cuptiGetCallbackState", &is_on, subscriber, driver_api, 1u))
        subscriber = nullptr;
    if (!subscriber) subscribe(library, kineto);
    try {
        std::vector<std::string> refused = enable_calls(true);
        is_in_use = true;
        return refused;
    } catch (...) {
        unsubscribe();
        throw;
    }
}

void offer_cupti() {
    const std::lock_guard lock(subscription_mutex);
    is_in_use = false;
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
