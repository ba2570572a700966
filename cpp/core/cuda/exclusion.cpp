#include "core/cuda/exclusion.h"

#include <pthread.h>

#include <algorithm>
#include <vector>

#include "core/base/error.h"
#include "core/base/tasks.h"

namespace interop {
namespace {

// Waits are bounded, since a thread inside may be running a user's code that wants our caller's
// lock.
constexpr std::chrono::seconds patience(5);

auto& exclusions = *new std::vector<const Exclusion*>;  // under ledger_mutex
std::atomic<int> threads_inside{0};
thread_local int own_depth = 0;

}  // namespace

const int Exclusion::fork_handler_ = pthread_atfork(nullptr, nullptr, after_fork_in_child);

void Exclusion::after_fork_in_child() noexcept {
    const auto is_lost = [](const Exclusion* one) {
        return one->thread_ != std::this_thread::get_id();
    };
    for (const Exclusion* one : exclusions) counts_[one->kind_] -= is_lost(one);
    exclusions.erase(std::remove_if(exclusions.begin(), exclusions.end(), is_lost),
                     exclusions.end());
    threads_inside = own_depth > 0;
}

Exclusion::Exclusion(Kind kind) : kind_(kind) {
    {
        Lock lock(ledger_mutex);
        exclusions.push_back(this);
        ++counts_[kind];
    }
    if (kind == capture || wait_until([] { return threads_inside == (own_depth > 0); }, patience))
        return;
    report_failure(text(
        kind == opening ? "a graph capture" : "defer_cleanup()",
        " waited five seconds for another thread's cleanup, and has begun beside it. That thread "
        "may be in a finalizer or a deallocate() that waits for this one, and can ruin a capture"));
}

Exclusion::~Exclusion() {
    Lock lock(ledger_mutex);
    const auto found = std::find(exclusions.begin(), exclusions.end(), this);
    if (found == exclusions.end()) return;
    exclusions.erase(found);
    --counts_[kind_];
}

bool Exclusion::by_this_thread(Kind kind) {
    if (!any(kind)) return false;
    Lock lock(ledger_mutex);
    return std::any_of(exclusions.begin(), exclusions.end(), [&](const Exclusion* one) {
        return one->kind_ == kind && one->thread_ == std::this_thread::get_id();
    });
}

NoNewCapture::NoNewCapture(Patience wish) : granted_(enter()) {
    if (granted_ || wish == or_not) return;
    granted_ = wait_until(enter, patience);
    if (!granted_)
        fail<BufferError>("another thread has been beginning a graph capture for five seconds");
}

bool NoNewCapture::enter() {
    if (own_depth++) return true;
    ++threads_inside;
    if (!Exclusion::any(Exclusion::opening) || Exclusion::by_this_thread(Exclusion::opening))
        return true;
    leave();
    return false;
}

void NoNewCapture::leave() noexcept {
    if (!--own_depth) --threads_inside;
}

}  // namespace interop
