// Handlers for the driver's calls.
#pragma once

#include <cstring>
#include <functional>
#include <optional>
#include <utility>

#include "checker/watch/watch.h"

namespace check {

struct Call {
    // Null before the call, so that a handler can run both before it and after.
    const CUresult* result;
    Name name;
    CUcontext context;
    // Stream 0 is the per-thread one.
    bool per_thread;
};

enum When {
    before = 1,
    after_success = 2,
    both = 3,
    after_failure = 4,
    always = 7,
    before_if_provoking = 8,
    for_work = after_success | before_if_provoking,
};

struct Handler {
    When when;
    std::function<void(const Call&, const char* parameters)> run;
};

// By the name of the driver's symbol.
using Handlers = std::unordered_map<std::string, Handler>;

// CUPTI shows a call's arguments as a struct of them, in order.
template <class Argument>
Argument next_argument(const char* parameters, size_t& offset) {
    offset = (offset + alignof(Argument) - 1) / alignof(Argument) * alignof(Argument);
    Argument argument;
    std::memcpy(&argument, parameters + offset, sizeof argument);
    offset += sizeof argument;
    return argument;
}

template <class... Arguments, class Run>
Handler make_handler(CUresult (*)(Arguments...), When when, Run run) {
    return {when, [run](const Call& call, [[maybe_unused]] const char* parameters) {
                [[maybe_unused]] size_t offset = 0;
                std::apply(run, std::tuple<const Call&, Arguments...>{
                                    call, next_argument<Arguments>(parameters, offset)...});
            }};
}

// The symbol and the signature are those that cuda.h gives the name.
#define CHECK_STRING(symbol) #symbol
#define ON(name, when, ...) \
    handlers[CHECK_STRING(name)] = make_handler(decltype (&::name)(), when, __VA_ARGS__)
// For a version of a call that cuda.h does not declare.
#define ON_SYMBOL(symbol, arguments, when, ...) \
    handlers[symbol] = make_handler(static_cast<CUresult(*) arguments>(nullptr), when, __VA_ARGS__)

void* driver_symbol(const char* symbol);
// Calls the driver, unseen by the handlers.
#define DRIVER(name, ...)                                                            \
    [&] {                                                                            \
        static const auto entry_ =                                                   \
            reinterpret_cast<decltype(&::name)>(driver_symbol(CHECK_STRING(name)));  \
        return entry_ ? entry_(__VA_ARGS__) : CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER; \
    }()

// order_calls.cpp
void add_order_handlers(Handlers& handlers);
// The stream, once the engine knows it. Nothing if it is capturing, and so runs no work.
std::optional<Key> running_stream(const Call& call, CUstream stream);
// The handle by which the driver knows it outside the call.
CUstream explicit_handle(const Call& call, CUstream stream);
// Before the call too, if it is handled `for_work`.
void submit(const Call& call, CUstream stream, Work work);
void record_event(const Call& call, CUevent event, CUstream stream);

// Calls act(engine, stream) under the lock, unless the stream is capturing.
template <class Act>
void on_stream(const Call& call, CUstream handle, Act act) {
    const std::optional<Key> key = running_stream(call, handle);
    if (!key) return;
    const Watched lock;
    if (Order::Stream* stream = lock->order.find(*key)) act(*Watched::engine, *stream);
}

// provoking.cpp. These do nothing unless races are being provoked.
inline std::atomic<bool> is_provoking{false};
// `is_awaited` if the call will wait for its stream.
void before_work(const Call& call, CUstream stream, bool is_awaited = false);
void after_work(const Call& call, CUstream stream);
void before_host_wait(const Clock& awaited);

// For before and after a wait by the host. It covers the work that was queued when it began, and
// not what other threads add.
template <class Snapshot>
void host_wait(const Call& call, Snapshot snapshot) {
    static thread_local Clock awaited;
    if (call.result) return Watched()->learn(std::exchange(awaited, {}));
    awaited = snapshot();
    if (is_provoking && call.name->find("Synchronize") != call.name->npos)
        before_host_wait(awaited);
}

// context_calls.cpp
void add_context_handlers(Handlers& handlers);

// counter_calls.cpp
void add_counter_handlers(Handlers& handlers);
// What this thread's next wait for a word stands for.
inline thread_local std::optional<CounterStep> relayed_wait;
std::vector<CounterStep> counter_steps(const CUstreamBatchMemOpParams* operations, size_t count);

// host_function_calls.cpp
void add_host_function_handlers(Handlers& handlers);
// For before and after a call that has the stream run code on the host.
void around_host_function(const Call& call, CUstream stream);

// memory_calls.cpp
void add_memory_handlers(Handlers& handlers);
// The driver's block that has this address. Empty if there is none.
Range driver_range_at(uintptr_t address);
// For a block of another process's that has just been opened. Gives its bytes.
Range add_imported(uintptr_t start, bool is_pooled);
// For before and after a call that frees a block.
void freed(const Call& call, uintptr_t start);
inline void discover(const Work& work) {
    for (const Touch& touch : work.touches) {
        if (touch.sure) discover(touch.range.begin);
    }
}

// sharing_calls.cpp
void add_sharing_handlers(Handlers& handlers);
void note_mapping(CUmemGenericAllocationHandle chunk, Range range);
void note_unmapping(Range range);

// copy_calls.cpp
void add_copy_handlers(Handlers& handlers);
Work copy_work(Name name, const CUDA_MEMCPY3D& copy);
Work fill_work(Name name, CUdeviceptr start, size_t row_bytes, size_t rows = 1, size_t pitch = 0);

// kernel_calls.cpp
void add_kernel_handlers(Handlers& handlers);
Work kernel_work(CUfunction function, void** parameters, void** extra, Operation* operation);

// graph_calls.cpp
void add_graph_handlers(Handlers& handlers);
// The stream has just made a node of this work.
void remember_captured(CUstream stream, Work work);

}  // namespace check
