// Decides how much released memory may wait for its users, and slows the program down past that.
//
// Right results come first, then never hanging, then overlap, and then memory. So each stream may
// have a batch waiting beside the one in use, and a wait that only saves memory is made by the
// host, which can give up. A stream could not.
#pragma once

#include "core/release/held.h"
#include "core/release/pooled.h"

namespace interop {

class MemoryPolicy {
public:
    static constexpr size_t unset = ~size_t(0), max_held_blocks = 16384;
    // An array worth a fence of its own. Less than two such are not worth a stall.
    static constexpr size_t large = size_t(16) << 20;

    // Waits until few enough of the stream's earlier arrays are dropped and still in use.
    ByteCounts before_wrap(Stream& recorded, size_t bytes);
    // The same for arrays on our own blocks, which the allocation can then reuse.
    void before_allocation(const Stream& stream, size_t bytes) {
        if (bytes >= large / 16 && is_crowded(Ledger::find(stream))) make_room(stream, Scope::ours);
    }
    // Such an array has ended, and its pool keeps the memory until these streams have caught up.
    void note_pooled(const Pooled& array) noexcept;

    // Whether a release on this thread may wait for that many bytes, since the GPU has no room for
    // as many again, and other libraries' pools cannot ask us for them.
    static bool is_scarce(const Context& context, size_t bytes);
    // Only then is the GPU asked.
    static bool is_huge(const Context& context, size_t bytes) {
        return bytes >= context.device_bytes / 16;
    }
    // A wait that only saves memory. False if it was interrupted, or gave up after a second, with a
    // warning.
    static bool wait_briefly(const Marks& marks);

    bool is_over_budget() const;
    // Ends the wait of the oldest held blocks until it is not. This one does not give up.
    void keep_to_budget();

    // With the ReleaseQueue's lock: a block has stopped being held.
    void note_returning(const Held& held, HeldBlocks::Key key);

    // `unset` stands for a quarter of the device's memory.
    std::atomic<size_t> max_held_bytes{unset};

private:
    enum class Scope { all, ours };

    static bool is_crowded(const Ledger* ledger) { return ledger && ledger->bytes() >= large; }
    static bool is_too_much(const Ledger& ledger);
    // Once it has given up on a stream's arrays, it does so at once and in silence, until that work
    // is over.
    static bool wait_briefly(Ledger& ledger, const Marks& marks);
    void make_room(const Stream& recorded, Scope scope);
    bool shed_oldest(Ledger& ledger, int device, Scope scope, bool& has_asked_pool);
    void wait_for_returning_array();

    // The ticket of the large array that last stopped being held, or 0.
    std::atomic<uint64_t> returning_{0};
};

}  // namespace interop
