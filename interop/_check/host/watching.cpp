// Starts the watch of the host, and extends it to each library that is loaded afterwards.
#include <link.h>

#include "_check/host/host.h"
#include "_check/watch/library.h"

namespace check {
namespace {

std::atomic<bool> is_started{false};
// A flag for each 2 MiB of addresses, many to a flag.
std::atomic<bool> regions[1 << 16];
// The loader's count of libraries, when we last went through them. Under Watched.
unsigned long long known_loads = 0;

template <class Visit>
bool any_region(Range range, Visit visit) {
    const uintptr_t first = range.begin >> 21;
    const uintptr_t count = std::min(((range.end - 1) >> 21) - first + 1, std::size(regions));
    for (uintptr_t index = 0; index < count; ++index) {
        if (visit(regions[(first + index) % std::size(regions)])) return true;
    }
    return false;
}

// Under Watched, so that no fork comes while we have the loader's lock.
std::vector<std::string> libraries_if_new() {
    const Watched lock;
    std::vector<std::string> paths;
    const auto add = [](dl_phdr_info* library, size_t, void* data) {
        auto& paths = *static_cast<std::vector<std::string>*>(data);
        if (paths.empty() && library->dlpi_adds == known_loads) return 1;
        known_loads = library->dlpi_adds;
        paths.emplace_back(library->dlpi_name);
        return 0;
    };
    dl_iterate_phdr(add, &paths);
    return paths;
}

void* replacement(const char* name) {
    void* function = system_call(name);
    return function ? function : signal_call(name);
}

void cover_new_libraries() {
    const std::vector<std::string> paths = libraries_if_new();
    if (paths.empty()) return;
    Dl_info ours;
    dladdr(&is_started, &ours);
    for (const std::string& path : paths) {
        if (path == ours.dli_fname || (!path.empty() && path.find('/') == path.npos)) continue;
        try {
            Library(path).redirect(replacement);
        } catch (const std::runtime_error& error) {
            note_unseen("the system calls of " + path + ": " + error.what());
        }
    }
    take_signals();
}

}  // namespace

bool has_pinned() { return is_started; }

bool may_be_pinned(Range range) {
    return range.begin < range.end && any_region(range, [](auto& flag) { return flag.load(); });
}

void note_pinned(Range range) {
    if (!can_watch_host) return note_unseen("the host's use of pinned memory, on this processor");
    any_region(range, [](auto& flag) { return !(flag = true); });
    cover_new_libraries();
    if (is_started) return;
    take_signals();  // another thread may still be going through the libraries
    is_started = true;
    const Watched engine;
    engine->memory.on_shared_use = [](const Use& use) { Watched::engine->pages.guard(use); };
}

void enter_driver() {
    is_in_driver = true;
    if (is_started) cover_new_libraries();
}

void leave_driver() {
    is_in_driver = false;
    if (is_started) close_after_traps();
}

}  // namespace check
