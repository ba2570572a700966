// Puts off the look at a released block's stream, while the program still has its array and only
// that stream uses it. Such a block is *dormant*: it keeps its history, and costs no driver call.
// It also stands for every later block on the same array, bytes and stream.
//
// Everything here needs the interpreter's lock.
#pragma once

#include "_core/block/allocation.h"
#include "_core/release/pooled.h"

namespace interop {

class Dormancy {
public:
    // Takes over a released block that has one stream, and may delete it. False if it cannot.
    bool take(Allocation& block);

    // Goes on with the release of those on this block's bytes, except on the consumer's stream.
    // Whether there were any.
    bool wake_overlapping(const Allocation& block, const Stream* consumer);
    // The same for those whose stream is idle. The others hold no memory, and so can stay.
    void wake_idle();

private:
    struct Slot final : Watcher {
        bool stands_for(const Allocation& other, const void* array) const;
        // Empties the slot, and returns its block, which is released again.
        Allocation& vacate() noexcept;
        void wake() noexcept;
        void object_ended(const void* fired) noexcept override;

        Allocation* block = nullptr;
        const void* identity = nullptr;
        Foreign watch;
        std::optional<Pooled> pooled;
    };

    // By a hash of their arrays. A newcomer wakes the block whose slot it takes.
    Slot slots_[256];
};

}  // namespace interop
