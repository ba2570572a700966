// The libraries' arrays that still wait for their users, for one recorded stream. Each stream has
// its own, as it has its own part of those pools, so one stuck pipeline does not hold up another.
//
// Holding an array costs nothing while the program has it too. Once the program has let go, it is
// *dropped*: without us, its pool could reuse the memory. The ReleaseQueue has the lock.
#pragma once

#include <map>
#include <set>
#include <unordered_map>

#include "core/block/array_pool.h"
#include "core/block/batches.h"
#include "core/cuda/mark.h"

namespace interop {

// The array that a held block keeps.
struct HeldArray {
    // Equal for the blocks that hold one array.
    const void* identity;
    // The identity is the interpreter's object, whose references tell whether it has been dropped.
    // Otherwise it is taken to be.
    bool is_witness;
    // Its memory comes from a resource of ours.
    bool is_ours;
    size_t bytes;
    std::optional<ByteCounts> counts_at_wrap;
};

class Ledger final : public Counted {
public:
    using Key = uint64_t;  // of a held block

    // The stream's, which is made on first use and ends with it.
    static Ledger& of(Stream& stream);
    static Ledger* find(const Stream& stream) { return static_cast<Ledger*>(stream.ledger.load()); }

    void add(Key key, const HeldArray& array);
    void remove(Key key, const void* identity);
    // Looks for arrays that have been dropped. It may find some only in a later call.
    void review();
    // A dropped array that turned out to be a view of one that the program has.
    void exempt(const void* identity);

    // A dropped array that its pool has, and keeps from reuse. True once such arrays come to enough
    // to be worth marks, which the caller then adds.
    bool note_pooled(const void* identity, size_t bytes, std::optional<ByteCounts> counts_at_wrap);
    void add_pooled(Marks marks, const ArrayPool& pool);
    // Forgets the oldest of them, until they come to no more than this.
    void limit_pooled(size_t bytes);
    void remove_pooled(uint64_t place);

    // Either an array that we hold, or some that are pooled.
    struct Dropped {
        uint64_t place;
        size_t bytes;
        const HeldArray* held;
        Marks marks;
        const ArrayPool* pool;
    };
    // There is one.
    const Dropped& oldest() const { return dropped_.begin()->second; }
    Key first_key(const void* identity) const { return *arrays_.at(identity).keys.begin(); }
    size_t dropped_bytes() const { return dropped_bytes_; }

    // Dropped or not. It may be read without the lock.
    size_t bytes() const { return bytes_.load(std::memory_order_relaxed); }

    Batches batches;
    // What a wait for this stream's arrays gave up on. There is no other until that has passed.
    Marks given_up_on;

private:
    struct Array {
        HeldArray facts;
        std::set<Key> keys;
        enum { shared, dropped, exempt } state;
        uint64_t place;  // in `shared_` or `dropped_`
    };
    using Shared = std::map<uint64_t, Array*>;

    void add_dropped(Dropped entry);
    void remove_dropped(uint64_t place);
    void count_as_dropped(Array& array);
    // Whether it has been dropped, and so taken out of `shared_`.
    bool review(Shared::iterator entry);

    std::unordered_map<const void*, Array> arrays_;
    // Both with the oldest first.
    Shared shared_;
    std::map<uint64_t, Dropped> dropped_;
    uint64_t places_ = 0, next_to_review_ = 0;
    size_t dropped_bytes_ = 0, pooled_bytes_ = 0;
    std::atomic<size_t> bytes_{0};

    // Pooled arrays that have no marks yet, and the latest of them.
    size_t unmarked_bytes_ = 0;
    std::pair<const void*, size_t> latest_pooled_;
};

}  // namespace interop
