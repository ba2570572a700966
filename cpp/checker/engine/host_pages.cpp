#include "checker/engine/host_pages.h"

#include <sys/mman.h>

#include <utility>

#include "checker/engine/erase_if.h"

namespace check {
namespace {

// Each is a mapping to the kernel, which gives a process only 65,530.
constexpr size_t max_spans = 8192;
constexpr int max_turns_with_neighbours = 4;
constexpr size_t max_copies_remembered = 1 << 16;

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
    if (pages.begin == pages.end) return;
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

Range HostPages::pages_to_protect(const Use& use) const {
    const Range bytes = use.known();
    const auto turns = turns_with_neighbours_.find({use.site.stack, bytes.begin});
    const bool spares = spares_neighbours_ || (turns != turns_with_neighbours_.end() &&
                                               turns->second >= max_turns_with_neighbours);
    const Range pages = (spares ? pages_within : pages_around)(bytes).within(use.block->host_pages);
    return pages.begin < pages.end ? pages : Range{bytes.end, bytes.end};
}

std::string HostPages::read_spared(const Guard& guard) {
    std::string bytes;
    for (const Range part :
         {Range{guard.bytes.begin, guard.pages.begin}, Range{guard.pages.end, guard.bytes.end}}) {
        if (part.begin >= part.end) continue;
        const bool is_closed =
            forbids(part.begin, Effect::reads) || forbids(part.end - 1, Effect::reads);
        if (is_closed) open(pages_around(part));
        bytes.append(reinterpret_cast<const char*>(part.begin), part.end - part.begin);
        if (is_closed) close(pages_around(part));
    }
    return bytes;
}

// After a race its pages are protected again, so that the next one has its line.
void HostPages::compare(Guard& guard) {
    if (guard.spared.empty() || guard.spared == read_spared(guard)) return;
    guard.spared.clear();
    turns_with_neighbours_.erase({guard.use.site.stack, guard.bytes.begin});
    guard.had_neighbour = false;
    judge_.weigh(guard.use, use_by_host({guard.bytes, Effect::writes, true}, {}, guard.use.block));
}

void HostPages::compare_all() {
    for (auto& [_, queued] : guards_) {
        for (Guard& guard : queued) compare(guard);
    }
}

void HostPages::stop_comparing(Range bytes) {
    if (!has_compared_) return;
    for (auto& [_, queued] : guards_) {
        for (Guard& guard : queued) {
            if (guard.bytes.overlaps(bytes)) guard.spared.clear();
        }
    }
}

// Whoever opens everything may write anywhere, in a stream's order.
void HostPages::open(Range pages) {
    if (pages.covers(everything)) stop_comparing(pages);
    change(pages, &Counts::openings, 1);
}

void HostPages::guard(const Use& use, bool is_awaited, bool is_only_read) {
    if (use.effect != Effect::reads) stop_comparing(use.dense ? use.range : use.block->range);
    if (is_awaited || !use.sure || use.effect == Effect::allocates) return;
    static const Name vague = intern(
        "some of the host's use of pinned or managed memory beside a kernel or a strided copy, "
        "whose bytes are unknown");
    if (!use.dense || use.effect == Effect::unknown) journal_.unseen(vague);
    const Range bytes = use.known();
    if (use.effect == Effect::unknown || bytes.begin == bytes.end || !has_room_for(use)) return;
    const auto count = use.effect == Effect::reads ? &Counts::readers : &Counts::writers;
    std::deque<Guard>& queued = guards_[use.moment.lane];
    if (!queued.empty()) {
        Guard& latest = queued.back();
        if (latest.count == count && bytes.covers(latest.bytes) && latest.bytes.covers(bytes))
            return void(latest.use.moment = use.moment);
    }
    Guard guard{use, bytes, pages_to_protect(use), count, use.block->host == Host::managed};
    if (!guard.pages.covers(bytes)) {
        static const Name rest = intern(
            "the host's use of pinned or managed memory at the ends of a copy, on pages that have "
            "other data too");
        // To read managed memory would move it.
        const bool can_compare = is_only_read && !guard.is_managed && use.block->host_pages.end &&
                                 !spans_.begin()->second.openings;
        if (can_compare) guard.spared = read_spared(guard);
        can_compare ? void(has_compared_ = true) : journal_.unseen(rest);
    }
    if (guard.pages.begin == guard.pages.end && guard.spared.empty()) return;
    begin(queued.emplace_back(std::move(guard)));
}

void HostPages::note_neighbour(Range page) {
    for (auto& [_, queued] : guards_) {
        for (Guard& guard : queued) guard.had_neighbour |= guard.pages.overlaps(page);
    }
}

void HostPages::spare_neighbours() {
    if (std::exchange(spares_neighbours_, true)) return;
    for (auto& [_, queued] : guards_) {
        for (Guard& guard : queued) {
            end(guard);
            guard.pages = pages_to_protect(guard.use);
            guard.spared.clear();
            begin(guard);
        }
    }
}

void HostPages::drop_finished() {
    for (auto each = guards_.begin(); each != guards_.end();) {
        std::deque<Guard>& queued = each->second;
        for (; !queued.empty() && order_.has_finished(queued.front().use.moment);
             queued.pop_front()) {
            Guard& guard = queued.front();
            end(guard);
            compare(guard);
            if (!guard.had_neighbour) continue;
            if (turns_with_neighbours_.size() == max_copies_remembered)
                turns_with_neighbours_.clear();
            ++turns_with_neighbours_[{guard.use.site.stack, guard.bytes.begin}];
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
