// Released blocks whose users have not finished yet. The ReleaseQueue has the lock.
#pragma once

#include <map>
#include <optional>
#include <set>

#include "core/block/allocation.h"
#include "core/cuda/mark.h"
#include "core/release/ledger.h"

namespace interop {

struct Held {
    // Or failed.
    bool all_recorded() const;

    Allocation* block;
    Marks marks;
    // What it counts for against the budget.
    size_t bytes;
    std::optional<HeldArray> array;
    // Why the block can never be shown to be idle, if so.
    std::string failure = {};
};

class HeldBlocks {
public:
    // Rises with each block.
    using Key = uint64_t;

    Key add(Held held);
    // Null if it has gone.
    const Held* find(Key key) const;
    Held take(Key key);

    // A block whose marks have all passed, or have failed; 0 if there is none. Gives up after
    // `patience` busy streams, and carries on from there next time.
    Key next_finished(size_t patience);
    // The oldest block that is `wanted`; 0 if there is none.
    template <class Wanted>
    Key oldest(Wanted wanted) const {
        for (const auto& [key, held] : by_age_) {
            if (wanted(key, held)) return key;
        }
        return 0;
    }

    Key latest() const { return latest_; }

    // These two may be read without the lock.
    size_t count() const { return count_; }
    size_t bytes() const { return bytes_.load(std::memory_order_relaxed); }

private:
    void leave_lane(Key key, const Held& held);

    std::map<Key, Held> by_age_;
    // A block queues in the lane of the last of its marks, so a stream that is stuck delays only
    // the blocks that it used.
    std::map<uint64_t, std::set<Key>> lanes_;
    uint64_t next_lane_ = 0;
    Key latest_ = 0;
    std::atomic<size_t> count_{0}, bytes_{0};
};

}  // namespace interop
