#include <pthread.h>

#include <mutex>
#include <unordered_set>

#include "_check/engine/facts.h"

namespace check {
namespace {

std::mutex mutex;

void unlock() { mutex.unlock(); }
[[maybe_unused]] const int fork_handlers = pthread_atfork([] { mutex.lock(); }, unlock, unlock);

}  // namespace

Name intern(std::string_view text) {
    static auto& names = *new std::unordered_set<std::string>;
    const std::lock_guard lock(mutex);
    return &*names.emplace(text).first;
}

}  // namespace check
