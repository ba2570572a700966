// The state of the process, and the core's only view of the interpreter that embeds it.
//
// Nothing in the core has a static destructor: deleters may run after main() has returned.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <mutex>
#include <string>
#include <thread>
#include <utility>

namespace interop {

inline thread_local bool in_foreign_hook = false;

// For an allocator hook. Its caller may hold a lock that another thread wants while it has the
// interpreter's, so the hook must neither wait for the interpreter's lock nor let go of it.
class InForeignHook {
public:
    explicit InForeignHook(bool inside = true) noexcept
        : outer_(std::exchange(in_foreign_hook, inside)) {}
    ~InForeignHook() { in_foreign_hook = outer_; }
    InForeignHook(const InForeignHook&) = delete;

private:
    bool outer_;
};

// The defaults describe a program with no interpreter.
struct Embedder {
    // Whether this thread may call the interpreter, or give up its lock.
    bool entered() noexcept { return !in_foreign_hook && holds_lock(); }

    virtual bool holds_lock() noexcept { return true; }
    // Asks for run_tasks() to be called soon. Must not wait for the interpreter's lock.
    virtual void wake() noexcept {}
    // Takes the interpreter's lock, on any thread, for as long as `work` runs.
    virtual void enter(void (*work)(void*), void* argument) noexcept { work(argument); }
    // Whether this thread is in a call from the interpreter that has let go of the lock, and so
    // will wait for it in any case.
    virtual bool will_relock() noexcept { return false; }
    virtual void* unlock() noexcept { return nullptr; }
    virtual void relock(void*) noexcept {}
    // Drops a reference to one of its objects, if this thread may and it is not the last.
    virtual bool drop_if_shared(void*) noexcept { return false; }
    // How many references one of its objects has, which any thread may ask.
    virtual size_t references(const void*) noexcept { return 1; }
    // Inside a handler: whether the exception is the user's interrupt, which is then raised again
    // in the program's own code.
    virtual bool keep_interrupt() noexcept { return false; }
    // Whether the user wants a wait to end. The interrupt is then raised in the program's own code.
    virtual bool is_interrupted() noexcept { return false; }
    // The rest are called only when entered().
    // Whether an object that only we refer to is a view of memory that the program still has.
    virtual bool is_view_in_use(const void*) { return false; }
    virtual void run(void (*work)(void*), void* argument) noexcept { work(argument); }
    // Between these two, the user's interrupt waits, so that it cannot cut a free in half.
    virtual void hold_interrupts() noexcept {}
    virtual void allow_interrupts() noexcept {}
    virtual void collect_garbage() {}
    // Names the program's line that is asking for memory. 0 if there is none.
    virtual uint32_t call_site() { return 0; }
    virtual void warn(const std::string&) noexcept {}
    // A warning to the caller, which throws if the program has made warnings errors.
    virtual void caution(const char*) {}
    // Whether an array library knows of a capture on this device that the core cannot see.
    virtual bool library_is_capturing(int) { return false; }
    // Has `fence` called where it cannot meet a capture that a library makes inside its own calls,
    // if there is such a place. `caller` is the thread that last called us.
    virtual void fence_unasked(void (*fence)(), std::thread::id /*caller*/) { fence(); }

protected:
    ~Embedder() = default;
};

extern Embedder* embedder;

// Set in a child forked after the driver was loaded, where no driver call is allowed.
inline std::atomic<bool> forked{false};
// Set once the interpreter starts to shut down. From then on a release leaks.
inline std::atomic<bool> exiting{false};

// Guards the bookkeeping that host memory needs too, and so is held across fork().
// Never held while calling the interpreter, or while waiting for the device.
extern std::mutex ledger_mutex;
using Lock = std::lock_guard<std::mutex>;

// Lets go of the interpreter's lock while it exists, if this thread has that and may.
class Unlocked {
public:
    Unlocked() noexcept : token_(embedder->unlock()) {}
    ~Unlocked() {
        if (token_) embedder->relock(token_);
    }
    Unlocked(const Unlocked&) = delete;

private:
    void* const token_;
};

// Runs a call that may block, without the interpreter's lock.
template <class Call>
auto blocking(Call call) {
    const Unlocked unlocked;
    return call();
}

// Sleeps, without the interpreter's lock, until `done()` or for that long. Returns `done()`.
template <class Done>
bool wait_until(Done done, std::chrono::milliseconds patience) {
    using namespace std::chrono;
    const auto deadline = steady_clock::now() + patience;
    for (microseconds pause(20); !done(); pause = std::min(2 * pause, microseconds(500))) {
        if (steady_clock::now() >= deadline) return false;
        blocking([pause] { std::this_thread::sleep_for(pause); });
    }
    return true;
}

}  // namespace interop
