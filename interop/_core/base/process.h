// The state of the process, and the core's only view of the interpreter that embeds it.
//
// Nothing in the core has a static destructor: deleters may run after main() has returned.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <mutex>
#include <string>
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
    // The same, but on a thread other than this one, which is about to wait.
    virtual void wake_elsewhere() noexcept {}
    virtual void* unlock() noexcept { return nullptr; }
    virtual void relock(void*) noexcept {}
    // Drops a reference to one of its objects, if this thread may and it is not the last.
    virtual bool drop_if_shared(void*) noexcept { return false; }
    // The rest are called only when entered().
    virtual void run(void (*work)(void*), void* argument) noexcept { work(argument); }
    virtual void collect_garbage() {}
    // Names the program's line that is asking for memory. 0 if there is none.
    virtual uint32_t call_site() { return 0; }
    virtual void warn(const std::string&) noexcept {}
    // Whether an array library knows of a capture on this device that the core cannot see.
    virtual bool library_is_capturing(int) { return false; }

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

// Runs a call that may block, without the interpreter's lock. The call must not throw.
template <class Call>
auto blocking(Call call) {
    void* token = embedder->unlock();
    auto result = call();
    if (token) embedder->relock(token);
    return result;
}

// Work that needs the interpreter. run() disposes of the task.
struct Task {
    virtual void run() noexcept = 0;
    Task* next_task = nullptr;

protected:
    ~Task() = default;
};

// A stack that any thread may push to without a lock. It is only ever emptied whole.
class Inbox {
public:
    void push(Task* task) noexcept {
        task->next_task = top_.load(std::memory_order_relaxed);
        while (!top_.compare_exchange_weak(task->next_task, task)) {
        }
    }
    bool empty() const noexcept { return !top_.load(std::memory_order_relaxed); }
    Task* take_oldest_first() noexcept;

private:
    std::atomic<Task*> top_{nullptr};
};

inline Inbox tasks;

// Runs the task now if this thread may call the interpreter, and queues it otherwise.
void submit(Task* task) noexcept;
// Queues the task in any case, for callers that may hold a lock.
void submit_later(Task* task) noexcept;
void run_tasks() noexcept;
// Also gives other threads a moment to finish the tasks they have taken.
void finish_tasks() noexcept;

// While a thread has paused tasks, it only queues them. Calls nest.
void pause_tasks() noexcept;
void resume_tasks() noexcept;

// For a hook that cannot do without the interpreter. Unless this thread has its lock, another runs
// the work, and this one gives up after a while rather than deadlock. The work may still run then.
void run_in_interpreter(std::function<void()> work);

// Reports a failure that has no caller to raise it to.
void report_failure(std::string message) noexcept;

// A reference to something foreign, which only the interpreter may drop.
class Owner {
public:
    using Drop = void (*)(void*);

    Owner() = default;
    Owner(void* object, Drop drop) noexcept : object_(object), drop_(drop) {}
    Owner(Owner&& other) noexcept : object_(other.forget()), drop_(other.drop_) {}
    Owner& operator=(Owner other) noexcept {
        std::swap(object_, other.object_);
        std::swap(drop_, other.drop_);
        return *this;
    }
    ~Owner() {
        if (object_) drop_later();
    }

    void* get() const noexcept { return object_; }
    explicit operator bool() const noexcept { return object_ != nullptr; }
    void* forget() noexcept { return std::exchange(object_, nullptr); }
    // Only from inside a task.
    void drop_now() {
        if (object_) drop_(forget());
    }

private:
    void drop_later() noexcept;

    void* object_ = nullptr;
    Drop drop_ = nullptr;
};

}  // namespace interop
