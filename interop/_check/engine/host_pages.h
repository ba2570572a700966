// Protects the pages of the host's memory that queued work still uses, so that the host's accesses
// to them trap. A page that the work only reads can still be read.
#pragma once

#include "_check/engine/journal.h"
#include "_check/engine/managed_pages.h"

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

    HostPages(const Order& order, Journal& journal) : order_(order), journal_(journal) {}

    // Until the host knows that the use is over.
    void guard(const Use& use);
    void drop_finished();
    // Ends the guards of the uses that overlap these bytes. If `writers_only`, readers keep theirs.
    void drop(Range bytes, bool writers_only = false);

    // Between these two, the pages have no protection. They nest.
    void open(Range pages) { change(pages, &Counts::openings, 1); }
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
        Range bytes, pages;
        uint64_t tick;
        int64_t Counts::* count;
        bool is_managed;
    };
    // Each entry holds from its address to the next one's.
    using Spans = std::map<uintptr_t, Counts>;

    void change(Range pages, int64_t Counts::* count, int by);
    void begin(const Guard& guard);
    void end(const Guard& guard);
    bool has_room_for(const Use& use);

    const Order& order_;
    Journal& journal_;
    ManagedPages managed_;
    Spans spans_{{0, {}}};
    std::map<uint32_t, std::deque<Guard>> guards_;  // by lane, the oldest first
    uint64_t version_ = 0;
};

}  // namespace check
