// The checker itself. It knows nothing of CUDA's calls or of Python, and takes no lock.
#pragma once

#include "checker/engine/counters.h"
#include "checker/engine/graph.h"
#include "checker/engine/host_pages.h"
#include "checker/engine/other_processes.h"

namespace check {

struct Engine {
    explicit Engine(std::string folder) : journal(std::move(folder)) {}

    void run(const Work& work, Order::Stream& stream, Site site) {
        order.step(stream);
        journal.count_work();
        stale_graphs.check_work(work);
        touch(work, stream, site, false);
    }

    // As part of the stream's latest step.
    void touch(const Work& work, Order::Stream& stream, Site site, bool in_graph) {
        others.catch_up();
        stream.is_jaxs |= work.maker == Maker::xla;
        memory.run(work, stream, site, in_graph);
        for (const Touch& each : work.touches) {
            if (each.effect == Effect::writes) counters.forget(each.reach());
        }
    }

    void run(CounterStep step, Order::Stream& stream) {
        step.address = others.word_at(step.address);
        counters.run(step, stream);
        others.tell(step, stream);
        judge.reconsider(true);
    }

    // The host has read a value that a stream wrote.
    void see_word(uintptr_t address, uint64_t value) {
        if (const auto clock = counters.before_write(others.word_at(address), value)) learn(*clock);
    }

    void allocate(Block block) {
        block.in_capture = captures > 0;
        memory.allocate(std::move(block));
    }

    // The bytes go back to the driver.
    void release(Range range, Site site) {
        memory.end_blocks(range, site);
        memory.forget(range);
        others.unmap(range);
        counters.forget(range);
        stale_graphs.forget(range);
        pages.drop(range);
    }

    // The driver may give the bytes to anyone once the stream gets here, so the free counts as the
    // first write of a new owner.
    void free_on_stream(Block next, Name call, Order::Stream& stream, Site site) {
        const Range range = next.range;
        memory.end_blocks(range, site);
        others.catch_up();
        memory.allocate(std::move(next));
        order.step(stream);
        memory.run({call, nullptr, {{range, Effect::writes, true}}}, stream, site, false);
        release(range, site);
    }

    // The host has seen this work finish.
    void learn(const Clock& finished) {
        if (others.is_on()) {
            others.catch_up();
            const Clock before = order.finished();
            order.learn(finished);
            others.tell_finished(before);
        } else {
            order.learn(finished);
        }
        judge.reconsider(false);
        pages.drop_finished();
    }

    // A race is reported once, and the host then goes on unhindered.
    void touch_from_host(Range range, Effect effect, Site site) {
        if (memory.touch_from_host(range, effect, site)) pages.drop(range, effect == Effect::reads);
    }

    // Forgets everything. Clocks go on rising, so one that a thread still has means nothing.
    void restart(std::string folder) {
        judge.give_up();
        order.end_everything();
        others.restart();
        pages.drop(HostPages::everything);
        memory.forget(HostPages::everything);
        stale_graphs.forget(HostPages::everything);
        counters.forget(HostPages::everything);
        captures = 0;
        journal.move_to(std::move(folder));
    }

    void flush() {
        others.catch_up();
        pages.compare_all();
        judge.give_up();
        journal.flush();
    }

    Order order;
    Journal journal;
    Judge judge{order, journal};
    Memory memory{order, judge, journal};
    Counters counters{order};
    OtherProcesses others{order, memory, counters, judge, journal};
    StaleGraphs stale_graphs{memory, journal};
    HostPages pages{order, judge, journal};
    int captures = 0;  // that are under way
};

}  // namespace check
