#include "_check/engine/order.h"

namespace check {

Order::Stream* Order::find(Key stream) {
    const auto found = streams_.find(stream);
    return found == streams_.end() ? nullptr : &found->second;
}

// A lane passes to a new stream once all its work is known to be over, which keeps clocks short.
Moment Order::free_lane() {
    for (Moment& last : closed_) {
        if (last.tick && !has_finished(last)) continue;
        const Moment taken = last;
        last = closed_.back();
        closed_.pop_back();
        return taken;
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
    clock.join(host_);
    clock.join(context.floor);
    ++stream.latest.tick;
    clock.add(stream.latest);
    if (stream.kind != StreamKind::non_blocking) {
        const bool is_legacy = stream.kind == StreamKind::legacy;
        clock.join(is_legacy ? context.blocking : context.legacy);
        (is_legacy ? context.legacy : context.blocking).join(clock);
    }
    context.all.join(clock);
}

void Order::record(Key event, Stream& stream) {
    step(stream);
    events_[event] = stream.clock;
}

void Order::wait(Stream& stream, Key event) {
    if (const auto found = events_.find(event); found != events_.end())
        stream.clock.join(found->second);
    step(stream);
}

Clock Order::of_stream(const Stream& stream) {
    Clock clock = stream.clock;
    if (stream.kind == StreamKind::legacy) clock.join(contexts_[stream.context].blocking);
    return clock;
}

Clock Order::of_event(Key event) const {
    const auto found = events_.find(event);
    return found == events_.end() ? Clock() : found->second;
}

}  // namespace check
