// Handles an access to a protected page. One that is no race is let through by opening the page for
// a single instruction. Any other signal goes to the program's own handler.
#include <signal.h>
#include <ucontext.h>
#include <unistd.h>

#include <utility>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "checker/host/host.h"

namespace check {

#ifdef __x86_64__
namespace {

using Action = struct sigaction;
constexpr greg_t fault_is_write = 1 << 1, trap_flag = 1 << 8;
// A step takes microseconds, and filling a block can take thousands of them.
constexpr int max_steps = 64;

// A child has its own handlers, even one that shares our memory until it calls exec().
std::atomic<pid_t> process{0};
Action programs_fault, programs_trap;

// These two are under Watched, and last until the next call of the driver.
auto& steps_on = *new std::unordered_map<uintptr_t, int>;
auto& left_open = *new std::vector<Range>;
std::atomic<bool> has_stepped{false};

struct Thread {
    // One instruction can reach several pages.
    Range stepping[8];
    size_t pages = 0;
    bool opened_for_driver = false;
    uint64_t retried_at = 0;
};
thread_local Thread thread;

Action& programs(int number) { return number == SIGSEGV ? programs_fault : programs_trap; }

bool is_write(const ucontext_t& context) {
    return context.uc_mcontext.gregs[REG_ERR] & fault_is_write;
}

void pass_on(int number, siginfo_t* info, void* context) {
    const Action action = programs(number);
    const bool was_sent = info->si_code <= 0;
    if (action.sa_handler == SIG_IGN && was_sent) return;
    if (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) {
        signal(number, SIG_DFL);
        if (was_sent || number == SIGTRAP) raise(number);  // a fault comes again by itself
        return;
    }
    if (action.sa_flags & SA_RESETHAND) programs(number) = {};
    action.sa_flags& SA_SIGINFO ? action.sa_sigaction(number, info, context)
                                : action.sa_handler(number);
}

void let_through(Engine& engine, Range page, ucontext_t& context) {
    engine.pages.open(page);
    has_stepped = true;
    const bool can_step =
        thread.pages < std::size(thread.stepping) && !sigismember(&context.uc_sigmask, SIGTRAP);
    const int steps = ++steps_on[page.begin];
    if (steps == 1) engine.pages.note_neighbour(page);
    if (can_step && steps <= max_steps) {
        thread.stepping[thread.pages++] = page;
        context.uc_mcontext.gregs[REG_EFL] |= trap_flag;
        return;
    }
    left_open.push_back(page);
    engine.journal.unseen(
        intern("some of the host's use of a pinned page that had a busy array beside a copy"));
}

// A thread's rights are a register with two bits for each key, which it gets back from the saved
// state.
void grant_reading(int key, ucontext_t& context) {
    constexpr unsigned saved_state = 13, rights_register = 9, no_access = 1, no_writing = 2;
    unsigned size, offset, unused;
    __cpuid_count(saved_state, rights_register, size, offset, unused, unused);
    auto* const state = reinterpret_cast<char*>(context.uc_mcontext.fpregs);
    uint32_t& rights = *reinterpret_cast<uint32_t*>(state + offset);
    rights = (rights & ~(no_access << 2 * key)) | no_writing << 2 * key;
}

// False if the fault is not of our making.
bool handle(uintptr_t address, ucontext_t& context) {
    const Effect effect = is_write(context) ? Effect::writes : Effect::reads;
    const Range byte{address, address + 1};
    if (Watched::is_held_here || !may_be_pinned(byte)) return false;
    const Site site = current_site();
    const Watched engine;
    // Another thread may have opened the page since.
    if (!engine->pages.forbids(address, effect))
        return std::exchange(thread.retried_at, engine->pages.version()) != engine->pages.version();
    if (is_in_driver) {
        engine->pages.open(HostPages::everything);
        return thread.opened_for_driver = true;
    }
    engine->touch_from_host(byte, effect, site);
    if (engine->pages.forbids(address, effect))
        let_through(*Watched::engine, pages_around(byte), context);
    return true;
}

void on_fault(int number, siginfo_t* info, void* context) {
    const int saved = errno;
    auto& state = *static_cast<ucontext_t*>(context);
    const bool is_keyed = info->si_code == SEGV_PKUERR;
    if (is_keyed && int(info->si_pkey) == ManagedPages::reading_key && !is_write(state)) {
        grant_reading(info->si_pkey, state);
    } else if ((!is_keyed && info->si_code != SEGV_ACCERR) ||
               !handle(key_of(info->si_addr), state)) {
        pass_on(number, info, context);
    }
    errno = saved;
}

void on_trap(int number, siginfo_t* info, void* context) {
    if (info->si_code <= 0 || !thread.pages) return pass_on(number, info, context);
    const int saved = errno;
    static_cast<ucontext_t*>(context)->uc_mcontext.gregs[REG_EFL] &= ~trap_flag;
    const Watched engine;
    while (thread.pages) engine->pages.close(thread.stepping[--thread.pages]);
    errno = saved;
}

bool is_ours(int number) { return (number == SIGSEGV || number == SIGTRAP) && getpid() == process; }

// The kernel kills a thread that traps while it blocks the signal.
sigset_t without_ours(sigset_t blocked) {
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGTRAP);
    return blocked;
}

template <int (*original)(int, const sigset_t*, sigset_t*)>
int set_mask(int how, const sigset_t* next, sigset_t* old) {
    if (!next || how == SIG_UNBLOCK) return original(how, next, old);
    const sigset_t blocked = without_ours(*next);
    return original(how, &blocked, old);
}

int set_action(int number, const Action* next, Action* old) {
    if (!is_ours(number)) {
        Action action = next ? *next : Action{};
        action.sa_mask = without_ours(action.sa_mask);
        return sigaction(number, next ? &action : nullptr, old);
    }
    const Action before = programs(number);
    if (next) programs(number) = *next;
    if (old) *old = before;
    return 0;
}

sighandler_t set_handler(int number, sighandler_t handler) {
    if (!is_ours(number)) return signal(number, handler);
    Action next{}, old{};
    next.sa_handler = handler;
    set_action(number, &next, &old);
    return old.sa_handler;
}

}  // namespace

void take_signals() {
    for (const int number : {SIGSEGV, SIGTRAP}) {
        Action ours{};
        ours.sa_sigaction = number == SIGSEGV ? on_fault : on_trap;
        ours.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER | SA_RESTART;
        sigaction(number, &ours, &programs(number));
    }
    process = getpid();
}

void close_after_traps() {
    if (!thread.opened_for_driver && !has_stepped) return;
    const Watched engine;
    if (std::exchange(thread.opened_for_driver, false)) engine->pages.close(HostPages::everything);
    has_stepped = false;
    for (const Range page : left_open) engine->pages.close(page);
    left_open.clear();
    steps_on.clear();
}

void add_signal_calls(std::vector<Replacement>& replacements) {
    const auto add = [&](const char* symbol, auto* ours) {
        replacements.push_back(
            {symbol, dlsym(RTLD_DEFAULT, symbol), reinterpret_cast<void*>(ours)});
    };
    add("sigaction", set_action);
    add("signal", set_handler);
    add("sigprocmask", set_mask<sigprocmask>);
    add("pthread_sigmask", set_mask<pthread_sigmask>);
}
#else
void take_signals() {}
void close_after_traps() {}
void add_signal_calls(std::vector<Replacement>&) {}
#endif

}  // namespace check
