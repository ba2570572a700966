// What happens before what: CUDA's rules for streams, events and the host.
#pragma once

#include <unordered_map>

#include "_check/engine/clock.h"

namespace check {

// Streams, events and contexts go by any number that is theirs alone.
using Key = uint64_t;

enum class StreamKind { legacy, per_thread, blocking, non_blocking };

class Order {
public:
    struct Stream {
        Key key, context;
        StreamKind kind;
        Moment latest;
        Clock clock;
    };

    Stream* find(Key stream);
    Stream& open(Key stream, Key context, StreamKind kind);
    void close(Key stream);

    // Queues a piece of work, which becomes the stream's latest.
    void step(Stream& stream);
    void record(Key event, Stream& stream);
    void wait(Stream& stream, Key event);
    void record_context(Key event, Key context) { events_[event] = of_context(context); }
    void wait_context(Key context, Key event) { contexts_[context].floor.join(of_event(event)); }
    void forget_event(Key event) { events_.erase(event); }

    // What a host that waited for it would know to have finished.
    Clock of_stream(const Stream& stream);
    Clock of_event(Key event) const;
    Clock of_context(Key context) { return contexts_[context].all; }

    // Threads tell each other things in ways that we cannot see, so the host has a single clock.
    void learn(const Clock& finished) { host_.join(finished); }
    bool has_finished(Moment moment) const { return host_.covers(moment); }

    size_t lanes() const { return lanes_; }

private:
    struct Context {
        Clock all, legacy, blocking;
        Clock floor;  // what every stream has been made to wait for
    };

    Moment free_lane();

    Clock host_;
    std::unordered_map<Key, Stream> streams_;
    std::unordered_map<Key, Clock> events_;
    std::unordered_map<Key, Context> contexts_;
    std::vector<Moment> closed_;  // the last work of each destroyed stream
    uint32_t lanes_ = 0;
};

}  // namespace check
