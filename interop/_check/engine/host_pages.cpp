#include "_check/engine/host_pages.h"

#include <sys/mman.h>

#include "_check/engine/erase_if.h"

namespace check {
namespace {

// Each is a mapping to the kernel, which gives a process only 65,530.
constexpr size_t max_spans = 8192;

}  // namespace

int HostPages::Counts::protection() const {
    if (openings || !(readers || writers)) return PROT_READ | PROT_WRITE;
    return writers ? PROT_NONE : PROT_READ;
}

bool HostPages::Counts::operator==(const Counts& other) const {
    return readers == other.readers && writers == other.writers && openings == other.openings &&
           managed == other.managed;
}

void HostPages::change(Range pages, int64_t Counts::* count, int by) {
    const auto start_at = [&](uintptr_t address) {
        return spans_.try_emplace(address, std::prev(spans_.upper_bound(address))->second).first;
    };
    const auto first = start_at(pages.begin), last = start_at(pages.end);
    for (auto span = first; span != last; ++span) {
        Counts& counts = span->second;
        const int before = counts.protection();
        counts.*count += by;
        if (counts.protection() == before) continue;
        ++version_;
        const uintptr_t start = span->first, stop = std::next(span)->first;
        const int after = counts.protection();
        const bool has_failed = counts.managed
                                    ? managed_.protect({start, stop}, after)
                                    : mprotect(reinterpret_cast<void*>(start), stop - start, after);
        // A forked child lacks the driver's pages, so it may fail to lift a protection.
        if (has_failed && after < before)
            journal_.unseen(intern("the host's use of memory whose pages could not be protected"));
    }
    for (const auto edge : {last, first}) {
        if (edge != spans_.begin() && edge->second == std::prev(edge)->second) spans_.erase(edge);
    }
}

void HostPages::begin(const Guard& guard) {
    if (guard.is_managed) change(guard.pages, &Counts::managed, 1);
    change(guard.pages, guard.count, 1);
}

void HostPages::end(const Guard& guard) {
    change(guard.pages, guard.count, -1);
    if (guard.is_managed) change(guard.pages, &Counts::managed, -1);
}

bool HostPages::has_room_for(const Use& use) {
    const bool is_managed = use.block->host == Host::managed;
    const char* lost = nullptr;
    if (spans_.size() >= max_spans) {
        lost = "the host's use of memory past 4,096 copies under way";
    } else if (is_managed && !ManagedPages::have_keys()) {
        lost = "the host's use of managed memory, for lack of the processor's protection keys";
    } else if (is_managed && managed_.cuts() >= max_spans) {
        lost = "the host's use of managed memory, after 4,096 different ranges of it";
    }
    if (lost) journal_.unseen(intern(lost));
    return !lost;
}

void HostPages::guard(const Use& use) {
    if (!use.sure || use.effect == Effect::allocates) return;
    static const Name vague = intern(
        "some of the host's use of pinned or managed memory beside a kernel or a strided copy, "
        "whose bytes are unknown");
    if (!use.dense || use.effect == Effect::unknown) journal_.unseen(vague);
    const Range bytes = use.known();
    if (use.effect == Effect::unknown || bytes.begin == bytes.end) return;
    const Range pages = pages_around(bytes).within(use.block->host_pages);
    if (!pages.covers(bytes)) {
        static const Name rest = intern(
            "the host's use of pinned memory that cannot be protected, such as the first and last "
            "page of a registered array");
        journal_.unseen(rest);
    }
    if (pages.begin >= pages.end || !has_room_for(use)) return;
    const auto count = use.effect == Effect::reads ? &Counts::readers : &Counts::writers;
    std::deque<Guard>& queued = guards_[use.moment.lane];
    if (!queued.empty()) {
        Guard& latest = queued.back();
        if (latest.count == count && bytes.covers(latest.bytes) && latest.bytes.covers(bytes))
            return void(latest.tick = use.moment.tick);
    }
    queued.push_back({bytes, pages, use.moment.tick, count, use.block->host == Host::managed});
    begin(queued.back());
}

void HostPages::drop_finished() {
    for (auto each = guards_.begin(); each != guards_.end();) {
        auto& [lane, queued] = *each;
        while (!queued.empty() && order_.has_finished({lane, queued.front().tick})) {
            end(queued.front());
            queued.pop_front();
        }
        each = queued.empty() ? guards_.erase(each) : std::next(each);
    }
}

void HostPages::drop(Range bytes, bool writers_only) {
    for (auto& [_, queued] : guards_) {
        erase_if(queued, [&](const Guard& guard) {
            if (!guard.bytes.overlaps(bytes) || (writers_only && guard.count != &Counts::writers))
                return false;
            end(guard);
            return true;
        });
    }
}

bool HostPages::forbids(uintptr_t address, Effect effect) const {
    const int needed = effect == Effect::reads ? PROT_READ : PROT_WRITE;
    return !(std::prev(spans_.upper_bound(address))->second.protection() & needed);
}

}  // namespace check
