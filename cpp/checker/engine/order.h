// What happens before what: CUDA's rules for streams, events and the host.
#pragma once

#include <deque>
#include <unordered_map>
#include <vector>

#include "checker/engine/clock.h"

namespace check {

// Streams, events and contexts go by any number that is theirs alone.
using Key = uint64_t;

enum class StreamKind { legacy, per_thread, blocking, non_blocking, host };

class Order {
public:
    struct Stream {
        Key key, context;
        StreamKind kind;
        Moment latest;
        // It leaves out what has_finished(), which comes before all new work anyway.
        Clock clock;
        // It has run one of XLA's kernels, so the program cannot name it.
        bool is_jaxs = false;
    };

    Stream* find(Key stream);
    Stream& open(Key stream, Key context, StreamKind kind);
    void close(Key stream);
    // Whatever is asked of `primary` as a whole now covers `green` too.
    void nest(Key green, Key primary) { contexts_[green].primary = &contexts_[primary]; }

    // Queues a piece of work, which becomes the stream's latest.
    void step(Stream& stream);
    void record(Key event, Stream& stream);
    void wait(Stream& stream, Key event);
    void wait(Stream& stream, const Clock& awaited, Key its_context);
    void record_context(Key event, Key context) { events_[event] = {of_context(context), context}; }
    void wait_context(Key context, Key event);
    void set_event(Key event, const Clock& clock) { events_[event] = {clock, 0}; }
    void forget_event(Key event) { events_.erase(event); }

    // What the stream's next work would come after.
    Clock before_next(const Stream& stream);

    // A hold is a wait for work that has not been queued yet. It ends when release() names that
    // work, or when the host sees the stream get past it.
    Moment hold(Stream& stream);
    void release(Moment hold, const Clock& awaited);
    bool is_held(const Clock& clock) const;
    // A copy of the stream's clock that release() keeps up to date.
    std::shared_ptr<const Clock> follow(const Stream& stream);

    // What a host that waited for it would know to have finished.
    Clock of_stream(const Stream& stream);
    Clock of_event(Key event) const;
    Clock of_context(Key context) { return contexts_[context].all; }

    // Threads tell each other things in ways that we cannot see, so the host has a single clock.
    void learn(const Clock& finished);
    const Clock& finished() const { return host_; }
    bool has_finished(Moment moment) const { return host_.covers(moment); }
    // The exception is a thread that tells nobody what it saw, and only frees that work's arrays.
    void learn_for_reuse(const Clock& finished) { freeing_.join(finished); }
    bool allows_reuse(Moment at) const { return has_finished(at) || freeing_.covers(at); }

    // All work is over, and no stream or event is known.
    void end_everything();

    size_t lanes() const { return lanes_; }

private:
    struct Context {
        // Whoever waits for it, or for its primary, has then waited for this work too.
        void include(const Clock& awaited);

        Clock all, legacy;
        Clock blocking;  // what blocking streams have queued since the legacy one last did
        Clock floor;     // what every stream has been made to wait for
        Context* primary = nullptr;
    };
    struct Event {
        Clock clock;
        Key context;
    };

    Moment free_lane();

    Clock host_, freeing_;
    std::unordered_map<Key, Stream> streams_;
    std::unordered_map<Key, Event> events_;
    std::unordered_map<Key, Context> contexts_;
    std::deque<Moment> closed_;  // the last work of each destroyed stream
    uint32_t lanes_ = 0;
    std::vector<Moment> holds_;
    // A host that began to wait before a hold's release has waited for its clock all the same.
    std::vector<std::pair<Moment, Clock>> released_;
    std::vector<std::weak_ptr<Clock>> followed_;
};

}  // namespace check
