// The context fence: one event behind all work in a context, even that of destroyed streams.
//
// Recording it invalidates every graph capture open in the context, so it takes a NoCapture, and a
// deleter never does it.
#pragma once

#include <optional>

#include "core/cuda/context.h"
#include "core/cuda/exclusion.h"
#include "core/cuda/mark.h"

namespace interop {

enum class Ordering { automatic, context, declared };

inline std::atomic<Ordering> ordering{Ordering::automatic};

// While this is true, no capture is in sight or can begin, and cleanup is not deferred. Making one
// may call the interpreter.
class NoCapture {
public:
    explicit NoCapture(Context& context);
    explicit operator bool() const noexcept { return pass_.has_value(); }

private:
    std::optional<NoNewCapture> pass_;
};

// A guess, which may be out of date at once.
inline bool may_fence(Context& context) { return bool(NoCapture(context)); }

// Before CUDA 12.5 there is no such event, and the host waits for the context instead.
inline bool fence_blocks() { return !driver.cuCtxRecordEvent; }

void record_fence(const Event& event, const NoCapture& granted);
Ref<Mark> fence_now(Context& context, const NoCapture& granted);

// For an export, which cannot be put off: waits for another thread's capture or deferral to end,
// and throws if it does not.
void record_fence_when_possible(const Event& event);

}  // namespace interop
