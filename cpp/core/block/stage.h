// The life of a block. ReleaseQueue::move() makes every change, and checks it against may_follow().
#pragma once

#include <cstdint>

namespace interop {

enum class Stage : uint8_t {
    live,  // something has a share

    // Its users may still be running.
    released,   // a thread is looking at them
    postponed,  // it may not look yet: a graph capture or defer_cleanup() is open
    queued,     // its array's library is to be asked first, which needs the interpreter
    held,       // it waits for their marks

    // Its users have finished, or the free is ordered after them.
    idle,            // a thread is giving it back
    idle_postponed,  // it may not do that yet
    idle_queued,     // that needs the interpreter

    gone,
    leaked,  // for good: it is never freed on a guess, and never given back twice
};

constexpr bool may_follow(Stage from, Stage to) {
    switch (from) {
        case Stage::live:
            return to == Stage::released || to == Stage::postponed || to == Stage::idle;
        case Stage::released:
            return to == Stage::postponed || to == Stage::queued || to == Stage::held ||
                   to == Stage::idle || to == Stage::leaked;
        case Stage::postponed:
        case Stage::queued:
        case Stage::held:
            return to == Stage::released;
        case Stage::idle:
            return to == Stage::idle_postponed || to == Stage::idle_queued || to == Stage::gone ||
                   to == Stage::leaked;
        case Stage::idle_postponed:
        case Stage::idle_queued:
            return to == Stage::idle;
        default:
            return false;
    }
}

// Whether some thread is at work on the block, or is about to be.
constexpr bool is_in_hand(Stage stage) {
    return stage == Stage::released || stage == Stage::queued || stage == Stage::idle ||
           stage == Stage::idle_queued;
}

}  // namespace interop
