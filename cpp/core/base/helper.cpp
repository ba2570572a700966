#include "core/base/helper.h"

#include <linux/futex.h>
#include <pthread.h>
#include <signal.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <cerrno>

#include "core/base/tasks.h"

namespace interop::helper {
namespace {

constexpr timespec tick{0, 10'000'000};
// Waking it costs the caller a system call, which a steady program should not pay at each step.
constexpr int ticks_before_sleep = 100;

// A futex, since whoever wakes the helper may not take a lock. A semaphore's time-out would follow
// the wall clock, which can be set back.
std::atomic<int> bell;
std::atomic<bool> started, woken, busy;
std::atomic<bool (*)() noexcept> watched;

void reset() noexcept {
    started = woken = busy = false;
    watched = nullptr;
    bell = 0;
}

[[maybe_unused]] const int set_up = [] {
    reset();
    return pthread_atfork(nullptr, nullptr, reset);
}();

// Whether the time ran out before the bell rang. Null is no time-out.
bool sleep_for(const timespec* time) {
    const bool ran_out =
        syscall(SYS_futex, &bell, FUTEX_WAIT_PRIVATE, 0, time) && errno == ETIMEDOUT;
    bell = 0;
    return ran_out;
}

[[noreturn]] void* serve(void*) {
    for (int idle_ticks = 0;; busy = false) {
        const auto round = watched.load();
        const bool ticked = sleep_for(round ? &tick : nullptr);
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
    bell = 1;
    syscall(SYS_futex, &bell, FUTEX_WAKE_PRIVATE, 1);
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
