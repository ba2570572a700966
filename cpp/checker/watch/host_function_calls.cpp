// Functions that a stream runs on the host. We queue one of ours before each, since the program
// learns there that the stream has come this far. The function's accesses to pinned memory are in
// the stream's order, and the driver's thread may block our signals, so no page is protected until
// another of ours has run after it.
#include "checker/host/host.h"
#include "checker/watch/calls.h"

namespace check {
namespace {

struct Arrival {
    std::shared_ptr<const Clock> reached;
    bool opens_pages;
};

void arrive(void* data) {
    const std::unique_ptr<Arrival> arrival(static_cast<Arrival*>(data));
    const Watched engine;
    engine->learn(*arrival->reached);
    if (arrival->opens_pages) engine->pages.open(HostPages::everything);
}

void depart(void*) { Watched()->pages.close(HostPages::everything); }

}  // namespace

void around_host_function(const Call& call, CUstream handle) {
    static thread_local bool opens_pages = false;
    handle = explicit_handle(call, handle);
    if (call.result) {
        if (std::exchange(opens_pages, false)) DRIVER(cuLaunchHostFunc, handle, depart, nullptr);
        return;
    }
    std::unique_ptr<Arrival> arrival;
    on_stream(call, handle, [&](Engine& engine, Order::Stream& stream) {
        engine.order.step(stream);
        arrival.reset(new Arrival{engine.order.follow(stream), has_pinned()});
    });
    if (!arrival) return;
    const bool opens = arrival->opens_pages;
    if (DRIVER(cuLaunchHostFunc, handle, arrive, arrival.get())) return;
    static_cast<void>(arrival.release());
    opens_pages = opens;
}

void add_host_function_handlers(Handlers& handlers) {
    const auto calls_back = [](const Call& call, CUstream stream, auto...) {
        around_host_function(call, stream);
    };
    ON(cuLaunchHostFunc, always, calls_back);
    ON_SYMBOL("cuLaunchHostFunc_v2", (CUstream), always, calls_back);
    ON(cuStreamAddCallback, always, calls_back);
}

}  // namespace check
