// The checker itself. It knows nothing of CUDA's calls or of Python, and takes no lock.
#pragma once

#include "_check/engine/memory.h"

namespace check {

struct Engine {
    explicit Engine(std::string folder) : journal(std::move(folder)) {}

    void run(const Work& work, Order::Stream& stream, Site site) {
        order.step(stream);
        journal.count_work();
        memory.run(work, stream, site, false);
    }

    // The driver may give the bytes to anyone once the stream gets here, so the free counts as the
    // first write of a new owner.
    void free_on_stream(Block next, Name call, Order::Stream& stream, Site site) {
        const Range range = next.range;
        memory.allocate(std::move(next));
        order.step(stream);
        memory.run({call, nullptr, {{range, Effect::writes, true}}}, stream, site, false);
        memory.forget(range);
    }

    Order order;
    Journal journal;
    Memory memory{order, journal};
};

}  // namespace check
