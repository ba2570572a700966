#include "_core/base/helper.h"

#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <time.h>

#include "_core/base/tasks.h"

namespace interop::helper {
namespace {

constexpr long tick_nanoseconds = 10'000'000;
// Waking it costs the caller a system call, which a steady program should not pay at each step.
constexpr int ticks_before_sleep = 100;

// A semaphore, since whoever wakes the helper may not take a lock.
sem_t bell;
std::atomic<bool> started, woken, busy;
std::atomic<bool (*)() noexcept> watched;

void reset() noexcept {
    started = woken = busy = false;
    watched = nullptr;
    sem_init(&bell, 0, 0);
}

[[maybe_unused]] const int set_up = (reset(), pthread_atfork(nullptr, nullptr, reset));

// False if the bell rang first.
bool sleep_a_tick() {
    timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_nsec += tick_nanoseconds;
    until.tv_sec += until.tv_nsec / 1'000'000'000;
    until.tv_nsec %= 1'000'000'000;
    return sem_timedwait(&bell, &until);
}

[[noreturn]] void* serve(void*) {
    for (int idle_ticks = 0;; busy = false) {
        const auto round = watched.load();
        const bool ticked = round ? sleep_a_tick() : (sem_wait(&bell), false);
        busy = true;
        if (exiting) {
            watched = nullptr;
            continue;
        }
        if ((woken.exchange(false) || ticked) && !tasks.empty())
            embedder->enter([](void*) { run_tasks(); }, nullptr);
        if (!ticked) continue;
        idle_ticks = round() ? 0 : idle_ticks + 1;
        if (idle_ticks < ticks_before_sleep) continue;
        idle_ticks = 0;
        watched = nullptr;
        if (round()) watched = round;  // something came just then
    }
}

void ring() noexcept {
    if (!started.exchange(true)) {
        sigset_t all, old;
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &old);
        pthread_t thread;
        started = !pthread_create(&thread, nullptr, serve, nullptr);
        pthread_sigmask(SIG_SETMASK, &old, nullptr);
        if (started) pthread_detach(thread);
    }
    sem_post(&bell);
}

}  // namespace

void wake() noexcept {
    if (!woken.exchange(true) || !started) ring();
}

void watch(bool (*round)() noexcept) noexcept {
    if (!watched && !watched.exchange(round)) ring();
}

void wait_until_idle() noexcept {
    wait_until([] { return !busy; }, std::chrono::seconds(1));
}

}  // namespace interop::helper
