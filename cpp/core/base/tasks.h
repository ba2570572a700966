// Work that needs the interpreter, from threads that may not have it.
#pragma once

#include <functional>

#include "core/base/process.h"

namespace interop {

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
bool may_run_tasks() noexcept;
void run_tasks() noexcept;

// While one exists, its thread only queues tasks.
class Paused {
public:
    Paused() noexcept;
    ~Paused();
    Paused(const Paused&) = delete;
};

// For a hook that cannot do without the interpreter. Unless this thread has its lock, another runs
// the work, and this one gives up after a while rather than deadlock. The work may still run then.
void run_in_interpreter(std::function<void()> work,
                        std::chrono::seconds patience = std::chrono::seconds(30));

// Reports a failure that has no caller to raise it to.
void report_failure(std::string message) noexcept;

}  // namespace interop
