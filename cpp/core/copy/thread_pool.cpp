#include "core/copy/thread_pool.h"

#include <pthread.h>
#include <signal.h>

#include <algorithm>
#include <chrono>
#include <list>
#include <utility>

namespace interop {
namespace {

struct ThreadPool {
    SpinLock mutex;
    // The rest change only under that.
    std::condition_variable_any has_work;
    std::list<Pieces*> jobs;
    size_t threads = 0, busy = 0, lingering = 0;
    std::atomic<size_t> offers{0};
};
ThreadPool& thread_pool = *new ThreadPool;

// Waking a thread for each piece can cost more than the link takes for it, above all in a virtual
// machine. So a thread stays awake for about as long as it would take to copy one. False if
// `count` is still `seen` by then.
bool linger(const std::atomic<size_t>& count, size_t seen) {
    using Clock = std::chrono::steady_clock;
    const Clock::time_point end = Clock::now() + std::chrono::microseconds(300);
    while (count == seen && Clock::now() < end) std::this_thread::yield();
    return count != seen;
}

// It leaves the program's signals to the program's threads, but for those that it causes itself.
bool start_thread(void* (*serve)(void*)) {
    sigset_t blocked, old;
    sigfillset(&blocked);
    for (const int own : {SIGSEGV, SIGBUS, SIGTRAP}) sigdelset(&blocked, own);
    pthread_sigmask(SIG_SETMASK, &blocked, &old);
    pthread_t thread;
    const bool has_started = !pthread_create(&thread, nullptr, serve, nullptr);
    pthread_sigmask(SIG_SETMASK, &old, nullptr);
    if (!has_started) return false;
    pthread_setname_np(thread, "interop.copy");
    pthread_detach(thread);
    return true;
}

}  // namespace

Cores::Cores() {
    if (!sched_getaffinity(0, sizeof set, &set)) return;
    // The machine has more cores than a set can name.
    for (int core = 0; core < CPU_SETSIZE; ++core) CPU_SET(core, &set);
}

Pieces::Pieces(const Cores& cores, size_t count, std::function<void(size_t)> work)
    : cores_(cores), work_(std::move(work)), is_done_(count) {
    const size_t wanted = cores.threads() - 1;
    const Held lock(thread_pool.mutex);
    while (thread_pool.threads < wanted && start_thread(serve)) ++thread_pool.threads;
    helpers_ = std::min(wanted, thread_pool.threads);
    thread_pool.jobs.push_back(this);
}

Pieces::~Pieces() {
    Held lock(thread_pool.mutex);
    thread_pool.jobs.remove(this);
    one_is_done_.wait(lock, [this] { return !running_; });
}

void Pieces::hand_out_until(size_t end) {
    Held lock(thread_pool.mutex);
    if (std::exchange(handed_out_, end) == end) return;
    ++thread_pool.offers;
    const size_t wanted = std::min(end - begun_, helpers_ - std::min(helpers_, thread_pool.busy));
    size_t awake = thread_pool.lingering;
    lock.unlock();
    for (; awake < wanted; ++awake) thread_pool.has_work.notify_one();
}

bool Pieces::help() {
    Held lock(thread_pool.mutex);
    const size_t waiting = handed_out_ - begun_;
    // With none running, the thread_pool may be busy with another thread's transfer.
    if (!waiting || (waiting < helpers_ && running_)) return false;
    do_next(lock);
    return true;
}

void Pieces::wait_beyond(size_t seen) {
    if (linger(done_, seen)) return;
    Held lock(thread_pool.mutex);
    one_is_done_.wait(lock, [&] { return done_ > seen; });
}

void Pieces::do_next(Held& lock) {
    const size_t piece = begun_++;
    ++running_;
    lock.unlock();
    work_(piece);
    lock.lock();
    --running_;
    is_done_[piece] = true;
    while (done_ < is_done_.size() && is_done_[done_]) ++done_;
    one_is_done_.notify_one();
}

void* Pieces::serve(void*) {
    Cores own;
    const auto has_room = [](const Pieces* job) {
        return job->begun_ < job->handed_out_ && thread_pool.busy < job->helpers_;
    };
    for (Held lock(thread_pool.mutex);;) {
        const auto found = std::find_if(thread_pool.jobs.begin(), thread_pool.jobs.end(), has_room);
        if (found == thread_pool.jobs.end()) {
            const size_t seen = thread_pool.offers;
            ++thread_pool.lingering;
            lock.unlock();
            linger(thread_pool.offers, seen);
            lock.lock();
            --thread_pool.lingering;
            if (thread_pool.offers == seen) thread_pool.has_work.wait(lock);
            continue;
        }
        Pieces& job = **found;
        thread_pool.jobs.splice(thread_pool.jobs.end(), thread_pool.jobs,
                                found);  // transfers take turns
        if (!CPU_EQUAL(&own.set, &job.cores_.set)) {
            own = job.cores_;
            sched_setaffinity(0, sizeof own.set, &own.set);
        }
        ++thread_pool.busy;
        job.do_next(lock);
        --thread_pool.busy;
    }
}

}  // namespace interop
