// Handlers for the driver's calls.
#pragma once

#include <cstring>
#include <functional>
#include <optional>

#include "_check/watch/watch.h"

namespace check {

struct Call {
    // Null before the call, so that a handler can run both before it and after.
    const CUresult* result;
    Name name;
    CUcontext context;
    // Stream 0 is the per-thread one.
    bool per_thread;
};

enum When { before = 1, after_success = 2, both = 3 };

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
void submit(const Call& call, CUstream stream, const Work& work);

// memory_calls.cpp
void add_memory_handlers(Handlers& handlers);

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
void remember_captured(CUstream stream, const Work& work);

}  // namespace check
