#include "checker/engine/gates.h"

#include "checker/engine/erase_if.h"

namespace check {
namespace {

using namespace std::chrono_literals;

constexpr auto patience = 1s;
// For an access that no stream's work ends: the host's own, or a free.
constexpr auto lingering = 100ms;
// A loop would otherwise stall at every turn.
constexpr int max_timeouts_in_a_row = 3;

Gates::Time now() { return std::chrono::steady_clock::now(); }

bool is_line(const Frame* frame, Place::Line line) {
    return frame && frame->file == line.file && frame->line == line.line;
}

}  // namespace

bool Place::is_at(const Site& site) const {
    if (!is_line(site.own, own)) return false;
    return !inner.file || is_line(site.stack->inner ? site.stack->inner : site.own, inner);
}

template <class Predicate>
void Gates::open_if(Predicate is_chosen) {
    erase_if(gates_, [&](const Gate& gate) {
        if (!is_chosen(gate)) return false;
        Target& target = *gate.target;
        const bool was_opened = gate.word->exchange(1);
        if (gate.state == State::passed || was_opened) {
            ++target.provoked;
            target.timeouts_in_a_row = 0;
        } else if (gate.deadline <= now()) {
            ++target.timed_out;
            ++target.timeouts_in_a_row;
        }
        return true;
    });
}

// Where one line makes both accesses, its work on a second stream is the later one.
bool Gates::needs_gate(const Target& target, Key stream, const Site& site) const {
    if (!target.earlier.is_at(site) || target.timeouts_in_a_row >= max_timeouts_in_a_row)
        return false;
    return std::none_of(gates_.begin(), gates_.end(), [&](const Gate& gate) {
        return gate.target == &target && gate.state == State::closed &&
               (gate.stream == stream || target.later.is_at(site));
    });
}

std::vector<Gates::Word*> Gates::before_work(Order::Stream& stream, const Site& site) {
    const Clock ahead = order_.before_next(stream);
    // The program has a wait there now.
    open_if([&](const Gate& gate) {
        const bool is_more_of_the_same =
            gate.stream == stream.key && gate.target->earlier.is_at(site);
        return gate.state == State::closed && gate.target->later.is_at(site) &&
               ahead.covers(gate.moment) && !is_more_of_the_same;
    });
    std::vector<Word*> words;
    for (Target& target : targets_) {
        if (used_ == capacity || !needs_gate(target, stream.key, site)) continue;
        order_.step(stream);
        ++target.held;
        words.push_back(&words_[used_++]);
        gates_.push_back({&target, words.back(), stream.key, stream.latest, now() + patience});
    }
    return words;
}

void Gates::note_race(const Use& earlier, const Use& later) {
    for (Gate& gate : gates_) {
        const bool is_behind =
            earlier.moment.lane == gate.moment.lane && earlier.moment.tick > gate.moment.tick;
        if (gate.state != State::closed || !is_behind || !gate.target->later.is_at(later.site))
            continue;
        gate.state = State::passed;
        gate.opener = later.stream;
        gate.deadline = now() + lingering;
    }
}

std::vector<Gates::Word*> Gates::after_work(const Order::Stream& stream) {
    std::vector<Word*> words;
    for (Gate& gate : gates_) {
        if (gate.state != State::passed || gate.opener != stream.key) continue;
        gate.state = State::opening;
        gate.deadline = now() + patience;
        words.push_back(gate.word);
    }
    return words;
}

void Gates::open_before(const Clock& awaited) {
    open_if([&](const Gate& gate) {
        return gate.state != State::opening && awaited.covers(gate.moment);
    });
}

void Gates::open_those_due(Time time) {
    open_if([&](const Gate& gate) { return *gate.word || gate.deadline <= time; });
}

}  // namespace check
