#include "core/base/tasks.h"

#include <future>
#include <stdexcept>

#include "core/base/foreign.h"
#include "core/base/helper.h"

namespace interop {
namespace {

thread_local struct {
    int pauses, loops;
    // What this thread has taken or made, and has still to run.
    Task *first, *last;

    void append(Task* chain) noexcept {
        if (!chain) return;
        (first ? last->next_task : first) = chain;
        for (last = chain; last->next_task;) last = last->next_task;
    }
} own;

// A task that releases more memory only queues that work, so a chain of owners of any length
// unwinds in this loop instead of on the stack. Other threads' later tasks wait for the next loop,
// so that they cannot keep this one going.
void run_from(void* chain) {
    ++own.pauses;
    ++own.loops;
    own.append(static_cast<Task*>(chain));
    while (own.first) std::exchange(own.first, own.first->next_task)->run();
    --own.loops;
    --own.pauses;
}

struct Warning final : Task {
    explicit Warning(std::string message) : message(std::move(message)) {}
    void run() noexcept override {
        embedder->warn(message);
        delete this;
    }
    std::string message;
};

struct Errand final : Task {
    explicit Errand(std::function<void()> work) : work(std::move(work)) {}
    void run() noexcept override {
        --own.pauses;  // so that work that runs out of memory can drain
        work();
        ++own.pauses;
        delete this;
    }
    std::packaged_task<void()> work;
};

struct Farewell final : Task {
    explicit Farewell(Foreign owner) : owner(std::move(owner)) {}
    void run() noexcept override {
        owner.drop_now();
        delete this;
    }
    Foreign owner;
};

}  // namespace

Task* Inbox::take_oldest_first() noexcept {
    if (empty()) return nullptr;
    Task *newest = top_.exchange(nullptr), *oldest = nullptr;
    while (newest) {
        Task* task = std::exchange(newest, newest->next_task);
        task->next_task = std::exchange(oldest, task);
    }
    return oldest;
}

bool may_run_tasks() noexcept { return !own.pauses && !exiting && embedder->entered(); }

void submit(Task* task) noexcept {
    if (!may_run_tasks()) return submit_later(task);
    task->next_task = nullptr;
    embedder->run(run_from, task);
}

void submit_later(Task* task) noexcept {
    if (own.loops) {
        task->next_task = nullptr;
        return own.append(task);
    }
    tasks.push(task);
    if (!own.pauses && !exiting) embedder->wake();
}

void run_tasks() noexcept {
    if ((own.first || !tasks.empty()) && may_run_tasks())
        embedder->run(run_from, tasks.take_oldest_first());
}

Paused::Paused() noexcept { ++own.pauses; }

Paused::~Paused() {
    if (--own.pauses || exiting) return;
    run_tasks();
    if (!tasks.empty()) embedder->wake();
}

void run_in_interpreter(std::function<void()> work, std::chrono::seconds patience) {
    if (embedder->holds_lock()) {
        const InForeignHook outside(false);
        return work();
    }
    auto* errand = new Errand(std::move(work));
    std::future<void> result = errand->work.get_future();
    tasks.push(errand);
    helper::wake();
    if (result.wait_for(exiting ? std::chrono::seconds(0) : patience) !=
        std::future_status::ready) {
        throw std::runtime_error(
            "a memory resource written in Python did not answer: no thread could get the GIL");
    }
    result.get();
}

void report_failure(std::string message) noexcept { submit_later(new Warning(std::move(message))); }

void Foreign::drop_soon() noexcept {
    if (object_) submit(new Farewell(std::move(*this)));
}

[[gnu::noinline]] void Foreign::drop_later() noexcept {
    submit_later(new Farewell(std::move(*this)));
}

}  // namespace interop
