// Words of memory that streams write and wait for. Unlike an event's, the wait may come first.
#pragma once

#include <map>

#include "checker/engine/facts.h"

namespace check {

struct CounterStep {
    enum Kind { write, at_least, equal, any_set, any_clear };

    // For a wait.
    bool is_ended_by(uint64_t word) const;

    Kind kind;
    uintptr_t address;
    uint64_t value;
    bool is_wide;
};

class Counters {
public:
    explicit Counters(Order& order) : order_(order) {}

    void run(const CounterStep& step, Order::Stream& stream);
    // What comes before the latest write of this value. Null if there is none.
    std::shared_ptr<const Clock> before_write(uintptr_t address, uint64_t value) const;
    // Something else has written these bytes, or they are gone.
    void forget(Range range);

private:
    struct Write {
        uint64_t value;
        Key context;
        std::shared_ptr<const Clock> clock;
    };
    struct Wait {
        CounterStep step;
        Moment hold;
    };

    void write(const CounterStep& step, Order::Stream& stream);
    void wait(const CounterStep& step, Order::Stream& stream);

    Order& order_;
    std::map<uintptr_t, std::deque<Write>> writes_;  // the latest few
    std::vector<Wait> waits_;
};

}  // namespace check
