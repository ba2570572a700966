// Starts the watch of the host, and knows roughly where pinned memory lies.
#include "checker/host/host.h"

namespace check {
namespace {

std::atomic<bool> is_started{false};
// A flag for each 2 MiB of addresses, many to a flag.
std::atomic<bool> regions[1 << 16];

template <class Visit>
bool any_region(Range range, Visit visit) {
    const uintptr_t first = range.begin >> 21;
    const uintptr_t count = std::min(((range.end - 1) >> 21) - first + 1, std::size(regions));
    for (uintptr_t index = 0; index < count; ++index) {
        if (visit(regions[(first + index) % std::size(regions)])) return true;
    }
    return false;
}

}  // namespace

std::vector<std::string> intercept_c_library() {
    static const std::vector<std::string> failures = [] {
        if (!can_watch_host) return std::vector<std::string>();
        std::vector<Replacement> replacements;
        add_system_calls(replacements);
        add_signal_calls(replacements);
        return replace_everywhere(replacements);
    }();
    return failures;
}

bool has_pinned() { return is_started; }

bool may_be_pinned(Range range) {
    return range.begin < range.end && any_region(range, [](auto& flag) { return flag.load(); });
}

void note_pinned(Range range) {
    if (!can_watch_host) return note_unseen("the host's use of pinned memory, on this processor");
    any_region(range, [](auto& flag) { return !(flag = true); });
    const Watched engine;
    if (is_started.exchange(true)) return;
    take_signals();
    engine->memory.on_shared_use = [](const Use& use, bool is_awaited, bool is_only_read) {
        Watched::engine->pages.guard(use, is_awaited, is_only_read);
    };
}

void enter_driver() { is_in_driver = true; }

void leave_driver() {
    is_in_driver = false;
    if (is_started) close_after_traps();
}

}  // namespace check
