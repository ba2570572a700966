// CUDA contexts and their events.
#pragma once

#include <vector>

#include "core/cuda/driver.h"
#include "core/base/foreign.h"

namespace interop {

class Stream;

// One object for each context ever seen, never deleted. A primary context stays retained, so it
// is lost only if someone resets it. Other contexts cannot be retained.
class Context {
public:
    // The thread's context if it is on `device`, else that device's primary context.
    // With a negative `device`: the thread's context, else the primary context of device 0.
    static Context& on(int device);
    static Context& of(CUcontext handle);

    // False once the context has been destroyed or reset; its handles are then dead.
    bool alive() const noexcept;

    // A stream with no user's work on it, for allocations that must be ready at once.
    Stream& quiet();
    // A blocking stream with no user's work on it. CUDA orders it against the legacy stream, so it
    // can stand in for that one while a capture forbids touching it.
    Stream& bridge();

    // A stream on which a green context waits for the fence of its primary one.
    Stream& relay();

    const CUcontext handle;
    // For a green context its primary one, whose fence covers them all. Otherwise itself.
    Context& whole;
    const bool is_primary;
    const unsigned long long id;
    const int device;
    const size_t device_bytes;
    Stream* const legacy;
    // Stand-ins for users whose stream we never saw. Only the context fence covers them.
    Stream* const anyone;
    Stream* const cai_readers;

private:
    friend class Event;
    friend class Stream;
    Context(CUcontext handle, CUcontext primary, unsigned long long id, int device,
            size_t device_bytes);

    mutable std::atomic<bool> lost_{false};
    std::atomic<Stream*> quiet_{nullptr}, bridge_{nullptr}, relay_{nullptr};
    std::mutex spares_mutex_;
    std::vector<CUevent> spare_events_;
    std::vector<CUstream> spare_streams_;
};

// The memory of the first device used, or 0 before that.
inline std::atomic<size_t> first_device_bytes{0};

// Makes a context current, and restores the thread's own afterwards.
class ContextScope {
public:
    explicit ContextScope(const Context& context) : ContextScope(context.handle) {}
    explicit ContextScope(CUcontext handle);
    ContextScope() : pushed_(false) {}  // leaves it as it is
    ~ContextScope();
    ContextScope(const ContextScope&) = delete;

private:
    bool pushed_;
};

// Events are reused and never destroyed, so this is also the most that were ever needed at once.
inline std::atomic<size_t> events_created{0};

// An event taken from its context's spares.
class Event {
public:
    explicit Event(Context& context);
    ~Event();
    Event(const Event&) = delete;

    bool done() const;
    void wait_on_host() const;

    Context& context;
    CUevent handle = nullptr;
};

}  // namespace interop
