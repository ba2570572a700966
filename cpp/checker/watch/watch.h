// What the files of this folder share. They turn a running program into calls of the Engine.
#pragma once

#include <cuda.h>

#include <atomic>
#include <mutex>
#include <optional>

#include "checker/engine/engine.h"

namespace check {

// The process's engine, locked. Its holder must not call the driver or take the GIL.
class Watched {
public:
    Watched() {
        is_held_here = true;
        mutex.lock();
    }
    ~Watched() {
        mutex.unlock();
        is_held_here = false;
    }
    Watched(const Watched&) = delete;
    Engine* operator->() const { return engine; }

    static inline Engine* engine = nullptr;
    static inline std::mutex mutex;
    static inline std::atomic<bool> is_on{false};
    // The program may have used the GPU before we watched.
    static inline std::atomic<bool> is_late{false};
    // For code that a signal can run at any point.
    static inline thread_local bool is_held_here = false;
};

inline void note_unseen(std::string_view what) {
    const Name name = intern(what);
    Watched()->journal.unseen(name);
}

// For what a failure keeps from us. `--strict` fails on it.
inline void note_fault(std::string_view what) {
    const Name name = intern(what);
    Watched()->journal.unseen(name, true);
}

// While it is set, this thread's kernels and copies are a library's own affair, and touch nothing.
inline thread_local bool is_housekeeping = false;

template <class Handle>
Key key_of(Handle handle) {
    return reinterpret_cast<uintptr_t>(handle);
}

// lines.cpp. Where this thread is in its Python code. It needs no GIL.
Site current_site();
// The line that gave this thread its work. It stands in where the thread runs none of the
// program's.
inline thread_local Site given_by;
// This line starts a backward pass, so autograd's threads work for it.
void begin_backward();
std::string this_threads_name();
// Tells one running Python function from another.
const void* current_frame();
struct Origins {
    // By the longest of these that a file's name starts with. Any other is the program's.
    std::map<std::string, Origin> by_prefix;
    uintptr_t main_globals = 0;
};
void set_origins(Origins origins);

// cupti.cpp. To attach or detach CUPTI can crash it while other threads use the GPU, and a thread
// that is inside a call whose callback is turned off may never be heard making that call again. So
// the callbacks stay on between checks, unless another tool then asks for CUPTI.
// Returns the driver's calls that it cannot watch, or throws with the reason if that is all.
// `kineto` is the library that has torch's profiler, or empty.
// Call it without the GIL.
std::vector<std::string> start_callbacks(const std::string& library, const std::string& kineto);
// From now on, another tool may have it.
void offer_cupti();
bool is_for_cuda_12();
bool is_still_subscribed();

// memory_calls.cpp. If we are late and know nothing of the address, asks the driver what is there.
void discover(uintptr_t address);
// Each of these ends what its file remembers, since handles may be reused while we do not watch.
void forget_allocations();
void forget_chunks();
void forget_graphs();

// graph_nodes.cpp. While it is set, this thread captures for a library that manages its graphs'
// pool itself, and that replays a graph only while the arrays at these addresses are its inputs.
inline thread_local std::optional<std::vector<uintptr_t>> vouched_inputs;

// workspaces.cpp. Each is given a library that calls cuBLAS or cuFFT, and throws if it does not.
void watch_blas_workspaces(const std::string& library);
void watch_fft_workspaces(const std::string& library);

// torch_blocks.cpp and torch_operations.cpp. These throw with the reason if they cannot.
void watch_torch_blocks(const std::string& library);
void watch_torch_pinned_blocks(const std::string& library);
// For each schema, with a bit for each argument: those that it always writes, those that it writes
// unless a flag among its arguments is false, and that flag's index or -1.
using WrittenArguments = std::unordered_map<std::string, std::tuple<uint64_t, uint64_t, int>>;
void watch_torch_operations(const std::string& library, WrittenArguments written_arguments);
void stop_watching_torch_operations();
// Between these two, the caller runs torch.add(a, b) and torch.cat([a, b]), from which we learn
// where torch keeps an operation's arguments.
void begin_torch_probe(uintptr_t a, uintptr_t b);
bool end_torch_probe();
// From whichever pool: it may be the result of the operation that this thread is in.
void note_torch_allocation(Range range);

bool is_in_torch();
// The operation of torch's that this thread is in.
struct Operation;
Operation* current_operation();
// What cuBLAS was last given within it.
Range& workspace_of(Operation& operation);
// Work with no touches yet. `operation` may be null.
Work begin_work(Name name, const Operation* operation);
// The tensor that has this address, as a touch. Its range is empty if there is none.
Touch operand_at(Operation& operation, uintptr_t address);

}  // namespace check
