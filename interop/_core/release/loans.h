// Held blocks whose memory belongs to an array library's pool, which cannot ask us for it.
//
// Holding one costs nothing while the program has the array too. Once only we have it, it is
// *stranded*: without us, its pool would have the memory back. The ReleaseQueue has the lock.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <unordered_map>

namespace interop {

struct Loan {
    // The serial of the recorded stream. Each has a count of its own, as it has its own part of
    // those pools, so one stuck pipeline does not hold up another.
    uint64_t stream;
    // Equal for the blocks that hold one array.
    const void* array;
    // `array` is the interpreter's object, whose references tell whether it is stranded. Otherwise
    // it is taken to be.
    bool is_witness;
    size_t bytes;
};

class Loans {
public:
    using Key = uint64_t;  // of the held block

    struct Stranded {
        size_t arrays = 0, bytes = 0;
        // Of the one that has waited longest.
        const void* oldest = nullptr;
        size_t oldest_bytes = 0;
        Key oldest_key = 0;
    };

    void add(Key key, const Loan& loan);
    void remove(Key key, const Loan& loan);
    // Takes a bounded time, and so may find some arrays only in a later call.
    Stranded stranded_on(uint64_t stream);
    // Whether it is held, and was not stranded when last looked at.
    bool is_shared(const Loan& loan) const;

    // Stranded or not. It may be read without the lock.
    size_t bytes() const { return bytes_.load(std::memory_order_relaxed); }

private:
    struct Array {
        std::set<Key> keys;
        Key place;  // in `shared` or `stranded`
        size_t bytes;
        bool is_stranded;
    };
    using Order = std::map<Key, const void*>;
    struct Ledger {
        // Returns the entry that follows in `shared`.
        Order::iterator review(Order::iterator entry);

        std::unordered_map<const void*, Array> arrays;
        Order shared, stranded;
        size_t stranded_bytes = 0;
        Key next_to_review = 0;
    };

    std::unordered_map<uint64_t, Ledger> ledgers_;
    std::atomic<size_t> bytes_{0};
};

}  // namespace interop
