// Protects the pages of the host's memory that queued work still uses, so that the host's accesses
// to them trap. A page that the work only reads can still be read.
//
// The work's first and last page may hold other data, its neighbours, and each access to those
// traps too. Once that has happened a few times to the same copy, we spare such pages. What the
// work reads there is then compared when it ends, which shows a write of the host's, but not its
// line.
#pragma once

#include "checker/engine/judge.h"
#include "checker/engine/managed_pages.h"

namespace check {

inline constexpr uintptr_t page_size = 4096;  // traps are handled on x86-64 alone

inline Range pages_around(Range bytes) {
    return {bytes.begin & -page_size, (bytes.end + page_size - 1) & -page_size};
}

inline Range pages_within(Range bytes) {
    const uintptr_t begin = (bytes.begin + page_size - 1) & -page_size;
    return {begin, std::max(begin, bytes.end & -page_size)};
}

class HostPages {
public:
    static constexpr Range everything{0, -page_size};

    HostPages(const Order& order, Judge& judge, Journal& journal)
        : order_(order), judge_(judge), journal_(journal) {}

    // Until the host knows that the use is over. `is_only_read` if no queued work may write there.
    void guard(const Use& use, bool is_awaited, bool is_only_read);
    // The host has used other data on the page.
    void note_neighbour(Range page);
    // From now on, because a trap or a failed system call could harm the program.
    void spare_neighbours();
    // Reports the spared bytes that have changed, under work that may not have ended.
    void compare_all();
    void drop_finished();
    // Ends the guards of the uses that overlap these bytes. If `writers_only`, readers keep theirs.
    void drop(Range bytes, bool writers_only = false);

    // Between these two, the pages have no protection. They nest.
    void open(Range pages);
    void close(Range pages) { change(pages, &Counts::openings, -1); }

    bool forbids(uintptr_t address, Effect effect) const;
    // Rises whenever a protection changes.
    uint64_t version() const { return version_; }

private:
    struct Counts {
        int protection() const;
        bool operator==(const Counts& other) const;
        int64_t readers = 0, writers = 0, openings = 0;
        int64_t managed = 0;  // how many of the readers and writers are on managed memory
    };
    struct Guard {
        Use use;
        Range bytes, pages;
        int64_t Counts::* count;
        bool is_managed;
        bool had_neighbour = false;
        std::string spared = {};  // the bytes outside `pages`, if we compare them
    };
    // A stack, and the first byte that it touched.
    using Copy = std::pair<const Frame*, uintptr_t>;
    // Each entry holds from its address to the next one's.
    using Spans = std::map<uintptr_t, Counts>;

    void change(Range pages, int64_t Counts::* count, int by);
    void begin(const Guard& guard);
    void end(const Guard& guard);
    bool has_room_for(const Use& use);
    Range pages_to_protect(const Use& use) const;
    std::string read_spared(const Guard& guard);
    void compare(Guard& guard);
    void stop_comparing(Range bytes);

    const Order& order_;
    Judge& judge_;
    Journal& journal_;
    ManagedPages managed_;
    Spans spans_{{0, {}}};
    std::map<uint32_t, std::deque<Guard>> guards_;  // by lane, the oldest first
    std::map<Copy, int> turns_with_neighbours_;
    bool spares_neighbours_ = false, has_compared_ = false;
    uint64_t version_ = 0;
};

}  // namespace check
