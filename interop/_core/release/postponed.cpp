#include "_core/release/postponed.h"

#include <deque>

namespace interop {
namespace {

Inbox arrivals;
auto& postponed = *new std::deque<Allocation*>;  // under ledger_mutex

void admit_arrivals() {
    for (Task* task = arrivals.take_oldest_first(); task; task = task->next_task) {
        postponed.push_back(static_cast<Allocation*>(task));
    }
}

}  // namespace

void postpone(Allocation* block) noexcept {
    ++postponed_count;
    arrivals.push(block);
}

Allocation* next_postponed() {
    Lock lock(ledger_mutex);
    admit_arrivals();
    if (postponed.empty()) return nullptr;
    Allocation* block = postponed.front();
    postponed.pop_front();
    --postponed_count;
    return block;
}

void for_each_postponed(const std::function<void(const Allocation&)>& visit) {
    Lock lock(ledger_mutex);
    admit_arrivals();
    for (const Allocation* block : postponed) visit(*block);
}

}  // namespace interop
