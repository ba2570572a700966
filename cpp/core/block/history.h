// One history for the same bytes: the table through which blocks on overlapping memory find each
// other's users.
//
// A block enters when its address first gets out, and stays until its users' work has finished.
// Blocks on exactly the same range share one History, so that any number of them cost no more to
// look through than one does.
#pragma once

#include "core/base/interval_tree.h"
#include "core/block/usage.h"
#include "core/block/user.h"

namespace interop {

class Allocation;

// Every call takes the table's one lock. A block's own lock comes first.
class History final : public Interval {
public:
    // A block's place in the list of its History.
    struct Member {
        const Allocation* block = nullptr;
        Member *previous = nullptr, *next = nullptr;
    };

    // Where these bytes stand in the table, which is the same for all their mappings.
    static Interval range_of(const void* start, size_t size);

    static History& enter(Member& member, const void* start, size_t size, const Users& users);
    // `users` are the ones that it has added and not taken out. This may delete the History.
    void leave(Member& member, const Users& users) noexcept;
    void add(const User& user);
    void remove(const User& user) noexcept;

    // Appends the users of overlapping bytes that have at least this access, and are not there yet.
    void gather(Access at_least, Users& into) const;

    // The bytes that only wrapped blocks cover, each counted once: those of live blocks, and the
    // rest that waiting ones have.
    static void count_wrapped(Accounts<size_t>& live, Accounts<size_t>& held);

    struct Range {
        uintptr_t start, end;
        bool is_wrapped;
        uint32_t site;
    };
    // One for each live block, by rising start.
    static std::vector<Range> live_ranges();

    // Addresses at which the same memory appears more than once: each such range, from its first
    // byte, shows the memory that `identity` names.
    static uint64_t new_identity();
    static void add_mapping(uintptr_t start, size_t size, uint64_t identity);
    static void remove_mapping(uintptr_t start) noexcept;

private:
    struct Entry {
        User user;
        size_t blocks;
    };

    class Summary;

    explicit History(const Interval& range) : Interval(range) {}
    Entry* find(const User& user);
    void count(const User& user);
    void discount(const User& user) noexcept;

    Member* members_ = nullptr;
    SmallVector<Entry, 2> entries_;
};

}  // namespace interop
