// Makes known races go wrong. A gate holds the earlier access's stream until the later access has
// been made. It is a word of the host's memory, for which that stream waits.
#pragma once

#include <atomic>
#include <chrono>

#include "checker/engine/facts.h"

namespace check {

// One access of a race, as a report of an earlier run has it.
struct Place {
    struct Line {
        Name file;
        int line;
    };

    bool is_at(const Site& site) const;

    Line own;
    Line inner;  // with no file, any will do
};

struct Target {
    Place earlier, later;
    // Of its gates: all; those that held until the other access; and those that timed out.
    uint64_t held = 0, provoked = 0, timed_out = 0;
    int timeouts_in_a_row = 0;
};

class Gates {
public:
    using Word = std::atomic<uint32_t>;  // 1 once the gate is open
    using Time = std::chrono::steady_clock::time_point;
    // No word is used twice, since a stream may look at its own long after it has opened.
    static constexpr size_t capacity = 1 << 18;

    Gates(Order& order, std::vector<Target> targets, Word* words)
        : order_(order), targets_(std::move(targets)), words_(words) {}

    // The stream is about to get work from `site`. It must first wait for the words returned.
    std::vector<Word*> before_work(Order::Stream& stream, const Site& site);
    void note_race(const Use& earlier, const Use& later);
    // The stream has got its work. It must now write 1 to the words returned.
    std::vector<Word*> after_work(const Order::Stream& stream);
    // The host is about to wait for this work, so no later access can come before it.
    void open_before(const Clock& awaited);
    void open_those_due(Time now);

    const std::vector<Target>& targets() const { return targets_; }

private:
    enum class State {
        closed,
        passed,   // the later access has been queued, or the host has made it
        opening,  // and its stream will open the gate
    };
    struct Gate {
        Target* target;
        Word* word;
        Key stream;
        Moment moment;
        Time deadline;
        State state = State::closed;
        Key opener = 0;
    };

    bool needs_gate(const Target& target, Key stream, const Site& site) const;
    // Opens and forgets each gate for which it is true.
    template <class Predicate>
    void open_if(Predicate is_chosen);

    Order& order_;
    std::vector<Target> targets_;
    Word* const words_;
    size_t used_ = 0;
    std::vector<Gate> gates_;
};

}  // namespace check
