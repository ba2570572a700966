// Keeps our calls and other threads' graph captures apart.
//
// Asking whether a stream is capturing and then touching it is a race, unless no capture can begin
// in between. So such code holds a NoNewCapture, and an Exclusion waits for it.
#pragma once

#include <atomic>
#include <thread>

namespace interop {

// It may end on any thread. In a forked child, only those of the thread that forked go on.
class Exclusion {
public:
    enum Kind {
        deferral,  // defer_cleanup(): no frees and no fences
        opening,   // a capture is beginning: no other thread touches a stream
        capture,   // a capture is open, on a stream that we may not know: no fences
    };

    explicit Exclusion(Kind kind);
    ~Exclusion();
    Exclusion(const Exclusion&) = delete;

    static bool any(Kind kind) noexcept { return counts_[kind] != 0; }
    static bool by_this_thread(Kind kind);

private:
    static void after_fork_in_child() noexcept;

    static inline std::atomic<int> counts_[3];
    static const int fork_handler_;
    const Kind kind_;
    const std::thread::id thread_ = std::this_thread::get_id();
};

inline bool deferring() noexcept { return Exclusion::any(Exclusion::deferral); }

// While this is true, no capture that we are told of can begin. They nest.
class NoNewCapture {
public:
    enum Patience {
        or_not,   // false if one is beginning now
        or_wait,  // waits for that to be over, and throws if it is not
    };

    explicit NoNewCapture(Patience patience = or_not);
    ~NoNewCapture() {
        if (granted_) leave();
    }
    NoNewCapture(const NoNewCapture&) = delete;

    explicit operator bool() const noexcept { return granted_; }

private:
    static bool enter();
    static void leave() noexcept;

    bool granted_;
};

}  // namespace interop
