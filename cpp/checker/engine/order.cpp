#include "checker/engine/order.h"

#include <utility>

#include "checker/engine/erase_if.h"

namespace check {

void Order::Context::include(const Clock& awaited) {
    for (Context* around = this; around; around = around->primary) around->all.join(awaited);
}

Order::Stream* Order::find(Key stream) {
    const auto found = streams_.find(stream);
    return found == streams_.end() ? nullptr : &found->second;
}

// A lane passes to a new stream once all its work is known to be over, which keeps clocks short.
// Each call looks at only a few, in turn.
Moment Order::free_lane() {
    for (int looks = 0; looks < 4 && !closed_.empty(); ++looks) {
        const Moment last = closed_.front();
        closed_.pop_front();
        if (!last.tick || has_finished(last)) return last;
        closed_.push_back(last);
    }
    return {lanes_++, 0};
}

Order::Stream& Order::open(Key stream, Key context, StreamKind kind) {
    if (Stream* known = find(stream)) return *known;
    return streams_[stream] = {stream, context, kind, free_lane(), {}};
}

void Order::close(Key stream) {
    if (const auto node = streams_.extract(stream)) closed_.push_back(node.mapped().latest);
}

void Order::step(Stream& stream) {
    Context& context = contexts_[stream.context];
    Clock& clock = stream.clock;
    ++stream.latest.tick;
    for (Context* around = &context; around; around = around->primary) {
        clock.join(around->floor);
        around->all.add(stream.latest);
    }
    clock.add(stream.latest);
    if (stream.kind == StreamKind::legacy) {
        clock.join(std::exchange(context.blocking, {}));
        context.legacy = clock;
    } else if (stream.kind != StreamKind::non_blocking) {
        clock.join(context.legacy);
        context.blocking.join(clock);
    }
}

void Order::record(Key event, Stream& stream) {
    step(stream);
    events_[event] = {stream.clock, stream.context};
}

void Order::wait(Stream& stream, Key event) {
    const auto found = events_.find(event);
    if (found == events_.end()) return step(stream);
    wait(stream, found->second.clock, found->second.context);
}

void Order::wait(Stream& stream, const Clock& awaited, Key its_context) {
    stream.clock.join(awaited);
    if (its_context != stream.context) contexts_[stream.context].include(awaited);
    step(stream);
}

void Order::wait_context(Key key, Key event) {
    const Clock awaited = of_event(event);
    Context& context = contexts_[key];
    context.floor.join(awaited);
    context.include(awaited);
}

Clock Order::before_next(const Stream& stream) {
    Clock clock = of_stream(stream);
    const Context& context = contexts_[stream.context];
    clock.join(context.floor);
    if (stream.kind != StreamKind::non_blocking) clock.join(context.legacy);
    return clock;
}

Moment Order::hold(Stream& stream) {
    step(stream);
    return holds_.emplace_back(stream.latest);
}

void Order::release(Moment hold, const Clock& awaited) {
    erase_if(holds_, [&](Moment each) { return each.lane == hold.lane && each.tick == hold.tick; });
    released_.emplace_back(hold, awaited);
    const auto update = [&](Clock& clock) {
        if (clock.covers(hold)) clock.join(awaited);
    };
    for (auto& [_, stream] : streams_) update(stream.clock);
    for (auto& [_, event] : events_) update(event.clock);
    for (auto& [_, context] : contexts_) {
        for (Clock* clock : {&context.all, &context.legacy, &context.blocking, &context.floor})
            update(*clock);
    }
    for (const auto& each : followed_) {
        if (const auto clock = each.lock()) update(*clock);
    }
}

bool Order::is_held(const Clock& clock) const {
    return std::any_of(holds_.begin(), holds_.end(), [&](Moment at) { return clock.covers(at); });
}

std::shared_ptr<const Clock> Order::follow(const Stream& stream) {
    auto clock = std::make_shared<Clock>(stream.clock);
    if (!is_held(*clock)) return clock;
    if (followed_.size() == followed_.capacity())
        erase_if(followed_, [](const auto& each) { return each.expired(); });
    followed_.push_back(clock);
    return clock;
}

Clock Order::of_stream(const Stream& stream) {
    Clock clock = stream.clock;
    if (stream.kind == StreamKind::legacy) clock.join(contexts_[stream.context].blocking);
    return clock;
}

Clock Order::of_event(Key event) const {
    const auto found = events_.find(event);
    return found == events_.end() ? Clock() : found->second.clock;
}

void Order::end_everything() {
    for (const auto& [_, context] : contexts_) learn(context.all);
    while (!streams_.empty()) close(streams_.begin()->first);
    events_.clear();
}

void Order::learn(const Clock& finished) {
    host_.join(finished);
    for (size_t before = 0; std::exchange(before, released_.size()) != released_.size();) {
        erase_if(released_, [&](const auto& each) {
            return has_finished(each.first) && (host_.join(each.second), true);
        });
    }
    erase_if(holds_, [&](Moment hold) { return has_finished(hold); });
}

}  // namespace check
