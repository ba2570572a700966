#include "_core/base/process.h"

#include <pthread.h>

#include <chrono>
#include <future>
#include <stdexcept>
#include <thread>

namespace interop {
namespace {

struct NoEmbedder final : Embedder {
} no_embedder;

thread_local int pauses = 0, own_task_loops = 0;
std::atomic<int> threads_running_tasks{0};

[[maybe_unused]] const int fork_handlers =
    pthread_atfork([] { ledger_mutex.lock(); }, [] { ledger_mutex.unlock(); },
                   [] {
                       ledger_mutex.unlock();
                       threads_running_tasks = own_task_loops;
                   });

bool may_run_tasks() noexcept { return !pauses && !exiting && embedder->entered(); }

// A task that releases more memory only queues that work, so a chain of owners of any length
// unwinds in this loop instead of on the stack.
void run_from(void* first) {
    ++pauses;
    ++own_task_loops;
    ++threads_running_tasks;
    auto* task = static_cast<Task*>(first);
    while (task || (task = tasks.take_oldest_first())) {
        std::exchange(task, task->next_task)->run();
    }
    --threads_running_tasks;
    --own_task_loops;
    --pauses;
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
        --pauses;  // so that work that runs out of memory can drain
        work();
        ++pauses;
        delete this;
    }
    std::packaged_task<void()> work;
};

struct Farewell final : Task {
    explicit Farewell(Owner owner) : owner(std::move(owner)) {}
    void run() noexcept override {
        owner.drop_now();
        delete this;
    }
    Owner owner;
};

}  // namespace

Embedder* embedder = &no_embedder;
std::mutex ledger_mutex;

Task* Inbox::take_oldest_first() noexcept {
    if (empty()) return nullptr;
    Task *newest = top_.exchange(nullptr), *oldest = nullptr;
    while (newest) {
        Task* task = std::exchange(newest, newest->next_task);
        task->next_task = std::exchange(oldest, task);
    }
    return oldest;
}

void submit(Task* task) noexcept {
    if (!may_run_tasks()) return submit_later(task);
    task->next_task = nullptr;
    embedder->run(run_from, task);
}

void submit_later(Task* task) noexcept {
    tasks.push(task);
    if (!pauses && !exiting) embedder->wake();
}

void run_tasks() noexcept {
    if (!tasks.empty() && may_run_tasks()) embedder->run(run_from, nullptr);
}

void finish_tasks() noexcept {
    using namespace std::chrono;
    run_tasks();
    if (!may_run_tasks()) return;
    // Bounded, because the other thread may be waiting for a lock that our caller holds.
    const auto deadline = steady_clock::now() + seconds(1);
    while (threads_running_tasks > own_task_loops && steady_clock::now() < deadline) {
        blocking([] { return std::this_thread::sleep_for(microseconds(50)), 0; });
    }
}

void pause_tasks() noexcept { ++pauses; }

void resume_tasks() noexcept {
    if (--pauses || tasks.empty() || exiting) return;
    embedder->entered() ? run_tasks() : embedder->wake();
}

void run_in_interpreter(std::function<void()> work) {
    if (embedder->holds_lock()) {
        const InForeignHook outside(false);
        return work();
    }
    auto* errand = new Errand(std::move(work));
    std::future<void> result = errand->work.get_future();
    tasks.push(errand);
    embedder->wake_elsewhere();
    if (result.wait_for(std::chrono::seconds(exiting ? 0 : 30)) != std::future_status::ready) {
        throw std::runtime_error(
            "a memory resource written in Python did not answer: no thread could get the GIL");
    }
    result.get();
}

void report_failure(std::string message) noexcept { submit_later(new Warning(std::move(message))); }

void Owner::drop_later() noexcept { submit_later(new Farewell(std::move(*this))); }

}  // namespace interop
