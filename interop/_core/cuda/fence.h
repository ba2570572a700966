// The context fence: one event behind all work in a context, even that of destroyed streams.
//
// Recording it invalidates every graph capture open in the context, so only explicit calls take
// it, and only while no capture is in sight.
#pragma once

#include "_core/cuda/context.h"

namespace interop {

enum class Ordering { automatic, context, declared };

inline std::atomic<Ordering> ordering{Ordering::automatic};
// Open defer_cleanup() blocks, in the process and on this thread.
inline std::atomic<int> deferrals{0};
inline thread_local int own_deferrals = 0;

// May call the interpreter.
bool capture_in_sight(Context& context);

inline bool may_fence(Context& context) {
    // Deferrals are read last, since looking for captures can let other threads run.
    return !capture_in_sight(context) && !deferrals;
}

// Only straight after may_fence() has said yes.
void record_fence(const Event& event);

// For an export, which cannot be put off: waits for another thread's capture or deferral to end,
// and throws if it does not.
void record_fence_when_possible(const Event& event);

}  // namespace interop
