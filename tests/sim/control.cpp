// The entry to every call, and what tests use to steer and question the simulation.
#include <dlfcn.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "state.h"

namespace sim {
namespace {

auto& violations = *new std::string;
// The test's own: interop's helper thread comes at times that no test can foresee.
auto& calls = *new std::map<std::thread::id, std::map<std::string, long>>;
thread_local const char* current_call = "";
pid_t initialised_in = 0;

struct Fault {
    std::string prefix;
    long countdown = 0;
    CUresult result = CUDA_SUCCESS;
    std::thread::id thread = std::this_thread::get_id();
    const char* struck = "";
};
auto& fault = *new Fault;

bool starts_with(const std::string& name, const std::string& prefix) {
    return !name.rfind(prefix, 0);
}

}  // namespace

void count_call(const std::string& name) { ++calls[std::this_thread::get_id()][name]; }

void note_violation(const std::string& what) {
    const std::string line = std::string(current_call) + ": " + what + "\n";
    if (violations.size() < 4096) violations += line;
    if (std::getenv("SIM_CUDA_STDERR")) std::fputs(line.c_str(), stderr);
}

void violate(const std::string& what, CUresult result) {
    note_violation(what);
    throw result;
}

CUresult api(const char* name, const std::function<void()>& body) {
    if (initialised_in && initialised_in != getpid()) {
        std::fprintf(stderr, "%s was called in a forked child\n", name);
        _exit(70);
    }
    std::lock_guard lock(mutex);
    if (!initialised) return CUDA_ERROR_NOT_INITIALIZED;
    current_call = name;
    count_call(name);
    if (fault.countdown && fault.thread == std::this_thread::get_id() && starts_with(name, fault.prefix) && !--fault.countdown) {
        fault.struck = name;
        return fault.result;
    }
    try {
        make_progress();
        body();
        make_progress();
        return CUDA_SUCCESS;
    } catch (CUresult result) {
        return result;
    }
}

}  // namespace sim

using namespace sim;

extern "C" {

// Hands over the log, which stays valid until the next call.
const char* sim_take_violations() {
    static auto& taken = *new std::string;
    std::lock_guard lock(mutex);
    taken = violations;
    violations.clear();
    return taken.c_str();
}

// Fails this thread's nth next call whose name starts with `prefix`. Returns the call that the last request
// struck, if it did.
const char* sim_fail(const char* prefix, long nth, int result) {
    std::lock_guard lock(mutex);
    const char* struck = fault.struck;
    fault = {prefix, nth, CUresult(result)};
    return struck;
}

// "streams", "events", "blocks", "virtual" (chunks, mappings and reservations), "withheld" bytes, or
// this thread's calls whose names start with `what`.
long sim_count(const char* what) {
    std::lock_guard lock(mutex);
    long count = 0;
    if (!std::strcmp(what, "streams")) return live_streams;
    if (!std::strcmp(what, "events")) return live_events;
    if (!std::strcmp(what, "withheld")) return withheld_on(0);
    if (!std::strcmp(what, "virtual")) return virtual_objects();
    if (!std::strcmp(what, "blocks")) {
        for (auto& [address, block] : blocks) count += !block->freed;
    }
    for (auto& [name, made] : calls[std::this_thread::get_id()]) count += starts_with(name, what) ? made : 0;
    return count;
}

CUresult cuInit(unsigned) {
    std::lock_guard lock(mutex);
    if (initialised_in && initialised_in != getpid()) return CUDA_ERROR_NOT_INITIALIZED;
    if (has("BROKEN")) return CUDA_ERROR_SYSTEM_DRIVER_MISMATCH;
    initialised_in = getpid();
    initialised = true;
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) { return *version = 13000, CUDA_SUCCESS; }

CUresult cuGetErrorName(CUresult result, const char** name) {
    *name =
        result == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : "CUDA_ERROR_SIMULATED";
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult, const char** text) { return *text = "simulated", CUDA_SUCCESS; }

// Only one version of each call exists here: the one that cuda.h selects.
CUresult cuGetProcAddress(const char* name, void** address, int, cuuint64_t,
                          CUdriverProcAddressQueryResult* status) {
    static void* const self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    *address = nullptr;
    for (const char* suffix : {"", "_v2", "_v3", "_v4", "WithFlags"}) {
        if (!*address) *address = dlsym(self, (std::string(name) + suffix).c_str());
    }
    // cuda.core refuses a driver that lacks a call, even one that it never makes.
    if (!*address) *address = reinterpret_cast<void*>(+[] { return CUDA_ERROR_NOT_SUPPORTED; });
    if (status) *status = CU_GET_PROC_ADDRESS_SUCCESS;
    return CUDA_SUCCESS;
}
}
