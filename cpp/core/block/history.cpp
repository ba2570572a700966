#include "core/block/history.h"

#include <pthread.h>

#include <map>

#include "core/block/allocation.h"

namespace interop {
namespace {

struct Mapping {
    uintptr_t end;
    uint64_t identity;
};

// It guards these two, and every History. Host memory is here too, so it is held across fork().
SpinLock mutex;
IntervalTree table;
auto& mappings = *new std::map<uintptr_t, Mapping>;

void unlock_table() { mutex.unlock(); }
[[maybe_unused]] const int fork_handlers =
    pthread_atfork([] { mutex.lock(); }, unlock_table, unlock_table);

// Memory with several mappings goes by made-up addresses: 1 TiB for each, above all real ones.
Interval in_table(const void* pointer, size_t size) {
    uintptr_t start = reinterpret_cast<uintptr_t>(pointer);
    if (auto next = mappings.upper_bound(start); next != mappings.begin()) {
        const auto& [first, mapping] = *std::prev(next);
        if (start < mapping.end) start += (uint64_t(1) << 63 | mapping.identity << 40) - first;
    }
    return {start, start + size};
}

// The size of a union of ranges that come by rising start.
struct Union {
    void add(const Interval& range) {
        bytes += range.end - std::min(std::max(range.start, end), range.end);
        end = std::max(end, range.end);
    }
    size_t bytes = 0;
    uintptr_t end = 0;
};

}  // namespace

// The users of many histories. Thousands of views of one array have only a few between them.
class History::Summary final : public IntervalTree::Summary {
public:
    void add(const Interval& range) {
        for (const Entry& entry : static_cast<const History&>(range).entries_)
            add({entry.user.stream.get(), entry.user.access});
    }
    void add(const Summary& other) {
        is_mixed_ |= other.is_mixed_;
        for (const Known& user : other.users_) add(user);
    }

    template <class IsNews>
    bool any(IsNews is_news) const {
        return is_mixed_ || std::any_of(users_.begin(), users_.end(), [&](const Known& user) {
                   return is_news(*user.stream, user.access);
               });
    }

private:
    // The summary ends before the entry that has a share of the stream does.
    struct Known {
        const Stream* stream;
        Access access;
    };

    void add(Known user) {
        if (is_mixed_) return;
        for (Known& known : users_) {
            if (!known.stream->same_as(*user.stream)) continue;
            known.access = std::max(known.access, user.access);
            return;
        }
        users_.push_back(user);
        is_mixed_ = users_.size() > 64;
    }

    SmallVector<Known, 4> users_;
    bool is_mixed_ = false;
};

Interval History::range_of(const void* start, size_t size) {
    Spin lock(mutex);
    return in_table(start, size);
}

History& History::enter(Member& member, const void* start, size_t size, const Users& users) {
    Spin lock(mutex);
    const Interval range = in_table(start, size);
    auto* history = static_cast<History*>(table.find(range));
    if (!history) {
        history = new History(range);
        table.insert(*history);
    }
    member.previous = nullptr;
    member.next = std::exchange(history->members_, &member);
    if (member.next) member.next->previous = &member;
    for (const User& user : users) history->count(user);
    return *history;
}

[[gnu::noinline]] void History::leave(Member& member, const Users& users) noexcept {
    {
        Spin lock(mutex);
        for (const User& user : users) discount(user);
        (member.previous ? member.previous->next : members_) = member.next;
        if (member.next) member.next->previous = member.previous;
        if (members_) return;
        table.erase(*this);
    }
    delete this;
}

History::Entry* History::find(const User& user) {
    for (Entry& entry : entries_) {
        if (entry.user.access == user.access && entry.user.stream->same_as(*user.stream))
            return &entry;
    }
    return nullptr;
}

void History::count(const User& user) {
    if (Entry* entry = find(user)) {
        ++entry->blocks;
    } else {
        entries_.push_back({user, 1});
        table.forget_summaries(*this);
    }
}

// The caller has a share of the stream, so this never ends one that is tied.
void History::discount(const User& user) noexcept {
    Entry* entry = find(user);
    if (--entry->blocks) return;
    table.forget_summaries(*this);
    std::swap(*entry, entries_.back());
    entries_.pop_back();
}

void History::add(const User& user) {
    Spin lock(mutex);
    count(user);
}

void History::remove(const User& user) noexcept {
    Spin lock(mutex);
    discount(user);
}

void History::gather(Access at_least, Users& into) const {
    Spin lock(mutex);
    const auto is_news = [&](const Stream& stream, Access access) {
        const auto is_same = [&](const User& known) { return known.stream->same_as(stream); };
        return access >= at_least && is_covered(stream) &&
               std::none_of(into.begin(), into.end(), is_same);
    };
    table.search<Summary>(
        *this, [&](const Summary& summary) { return summary.any(is_news); },
        [&](const Interval& found) {
            for (const Entry& entry : static_cast<const History&>(found).entries_) {
                if (is_news(*entry.user.stream, entry.user.access)) into.push_back(entry.user);
            }
        });
}

void History::count_wrapped(Accounts<size_t>& live, Accounts<size_t>& held) {
    // Each takes in the one before it.
    enum { ours, with_live, with_held, none };
    Union unions[Accounts<size_t>::rows][none];
    {
        Spin lock(mutex);
        table.for_each([&](const Interval& range) {
            for (Member* member = static_cast<const History&>(range).members_; member;
                 member = member->next) {
                const Allocation& block = *member->block;
                const Standing standing = block.standing();
                const int first = standing == Standing::given_back        ? none
                                  : block.library() != Requester::wrapped ? ours
                                  : standing == Standing::live            ? with_live
                                                                          : with_held;
                for (int each = first; each < none; ++each)
                    unions[live.row(block.place)][each].add(range);
            }
        });
    }
    for (int row = 0; row < live.rows; ++row) {
        live.bytes[row][int(Requester::wrapped)] =
            unions[row][with_live].bytes - unions[row][ours].bytes;
        held.bytes[row][int(Requester::wrapped)] =
            unions[row][with_held].bytes - unions[row][with_live].bytes;
    }
}

std::vector<History::Range> History::live_ranges() {
    std::vector<Range> ranges;
    Spin lock(mutex);
    table.for_each([&](const Interval& range) {
        for (Member* member = static_cast<const History&>(range).members_; member;
             member = member->next) {
            const Allocation& block = *member->block;
            if (block.standing() == Standing::live)
                ranges.push_back(
                    {range.start, range.end, block.library() == Requester::wrapped, block.site});
        }
    });
    return ranges;
}

uint64_t History::new_identity() {
    static std::atomic<uint64_t> made{0};
    return made++ % (1 << 22);
}

void History::add_mapping(uintptr_t start, size_t size, uint64_t identity) {
    Spin lock(mutex);
    mappings[start] = {start + size, identity};
}

void History::remove_mapping(uintptr_t start) noexcept {
    Spin lock(mutex);
    mappings.erase(start);
}

}  // namespace interop
