// Who owns each byte, and which work on it may still be running.
#pragma once

#include <array>
#include <functional>

#include "checker/engine/judge.h"

namespace check {

// Pools nest, so a new block simply takes its bytes from whatever had them.
class Memory {
public:
    Memory(Order& order, Judge& judge, Journal& journal)
        : order_(order), judge_(judge), journal_(journal) {
        starts_.fill({0, pieces_.end()});
    }
    Memory(const Memory&) = delete;

    void allocate(Block block);
    // For one that was allocated before we watched: it gets those of its bytes that have no owner.
    void underlay(Block block);
    // For an array in a pool that we cannot see: it becomes a block, and keeps the work so far.
    // False if it lies in a pool that we do see.
    bool adopt(Block block);
    // A free by some other pool than the block's is ignored.
    void free(uintptr_t address, Name pool, Site site);
    // Of whichever pools.
    void end_blocks(Range range, Site site);
    // The bytes are no longer the ones that were at these addresses.
    void forget(Range range);
    void hand_over(const HandOver& hand_over);
    // The array is still being written, and whoever has `awaited` has waited for just that.
    void note_writer(Range range, const Clock& awaited);
    // `work` is the latest on `stream`.
    void run(const Work& work, const Order::Stream& stream, Site site, bool in_graph);

    // The host reads or writes the bytes now. True if that is a race.
    bool touch_from_host(Range range, Effect effect, Site site);

    // Calls visit(bytes, their block) for each part of `range` that has one.
    template <class Visit>
    void for_each_block(Range range, Visit visit) {
        for (auto at = from(range.begin); at != pieces_.end() && at->first < range.end; ++at)
            visit(at->second.range, at->second.block);
    }
    template <class Visit>
    void for_each_use(Range range, Visit visit) {
        for (auto at = from(range.begin); at != pieces_.end() && at->first < range.end; ++at)
            std::for_each(at->second.uses.begin(), at->second.uses.end(), visit);
    }
    Block* block_at(uintptr_t address);
    size_t records() const;

    // Is told of each use of memory that the host can touch too.
    std::function<void(const Use&, bool is_awaited, bool is_only_read)> on_shared_use;
    // Is told of every use, with what it comes after.
    std::function<void(const Use&, const Clock&)> on_use;

private:
    // Bytes that have had the same owners. `uses` can be those of earlier owners too.
    struct Piece {
        Range range;
        std::shared_ptr<Block> block;
        std::vector<Use> uses;
    };
    using Pieces = std::map<uintptr_t, Piece>;

    // The first that ends after `address`.
    Pieces::iterator from(uintptr_t address);
    Piece* piece_at(uintptr_t address);
    // Returns the upper part. `address` is inside the piece, and not its start.
    Pieces::iterator split(Pieces::iterator piece, uintptr_t address);
    // The pieces that lie in `range`, after splitting those across its ends.
    std::pair<Pieces::iterator, Pieces::iterator> isolate(Range range);
    void erase(Pieces::iterator first, Pieces::iterator last);
    std::pair<uintptr_t, Pieces::iterator>& slot_for(uintptr_t start) {
        return starts_[start * 0x9E3779B97F4A7C15 >> 52];
    }
    Piece& carve(Block&& block);
    bool is_only_read(const Piece& piece, const Use& use) const;
    void touch(Piece& piece, Use use, const Clock& clock);

    Order& order_;
    Judge& judge_;
    Journal& journal_;
    Pieces pieces_;
    // Most addresses that we are asked about start a piece. Between two questions the program has
    // pushed the tree out of the CPU's cache, so a search would miss at every level.
    std::array<std::pair<uintptr_t, Pieces::iterator>, 4096> starts_;
    uint64_t serial_ = 0;
};

}  // namespace check
