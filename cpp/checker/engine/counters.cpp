#include "checker/engine/counters.h"

#include "checker/engine/erase_if.h"

namespace check {

bool CounterStep::is_ended_by(uint64_t word) const {
    // In the top bits, both widths wrap around alike.
    const auto top = [&](uint64_t bits) { return is_wide ? bits : bits << 32; };
    if (kind == at_least) return int64_t(top(word - value)) >= 0;
    if (kind == equal) return !top(word ^ value);
    return top(kind == any_set ? word & value : ~(word | value));
}

void Counters::run(const CounterStep& step, Order::Stream& stream) {
    step.kind == CounterStep::write ? write(step, stream) : wait(step, stream);
}

void Counters::write(const CounterStep& step, Order::Stream& stream) {
    constexpr size_t kept = 16;
    order_.step(stream);
    auto& writes = writes_[step.address];
    if (writes.size() == kept) writes.pop_front();
    const Write& made =
        writes.emplace_back(Write{step.value, stream.context, order_.follow(stream)});
    erase_if(waits_, [&](const Wait& each) {
        if (order_.has_finished(each.hold)) return true;
        if (each.step.address != step.address || !each.step.is_ended_by(step.value)) return false;
        order_.release(each.hold, *made.clock);
        return true;
    });
}

// It may end as soon as the first of the writes since which the word has always been right.
void Counters::wait(const CounterStep& step, Order::Stream& stream) {
    const auto& writes = writes_[step.address];
    auto first = writes.end();
    while (first != writes.begin() && step.is_ended_by(std::prev(first)->value)) --first;
    if (first != writes.end()) return order_.wait(stream, *first->clock, first->context);
    erase_if(waits_, [&](const Wait& each) { return order_.has_finished(each.hold); });
    waits_.push_back({step, order_.hold(stream)});
}

std::shared_ptr<const Clock> Counters::before_write(uintptr_t address, uint64_t value) const {
    const auto found = writes_.find(address);
    if (found == writes_.end()) return {};
    const auto write = std::find_if(found->second.rbegin(), found->second.rend(),
                                    [&](const Write& each) { return each.value == value; });
    return write == found->second.rend() ? nullptr : write->clock;
}

void Counters::forget(Range range) {
    if (!writes_.empty())
        writes_.erase(writes_.lower_bound(range.begin), writes_.lower_bound(range.end));
}

}  // namespace check
