// Who owns each byte, and which work on it may still be running. This is where races are found.
#pragma once

#include <array>

#include "_check/engine/journal.h"

namespace check {

// Pools nest, so a new block simply takes its bytes from whatever had them.
class Memory {
public:
    Memory(const Order& order, Journal& journal) : order_(order), journal_(journal) {
        starts_.fill({0, pieces_.end()});
    }
    Memory(const Memory&) = delete;

    void allocate(Block block);
    // For an array in a pool that we cannot see: it becomes a block, and keeps the work so far.
    // False if it lies in a pool that we do see.
    bool adopt(Block block);
    // A free by some other pool than the block's is ignored.
    void free(uintptr_t address, Name pool, Site site);
    // The bytes have gone back to the driver.
    void forget(Range range);
    void hand_over(const HandOver& hand_over);
    // `work` is the latest on `stream`.
    void run(const Work& work, const Order::Stream& stream, Site site, bool in_graph);

    const Block* block_at(uintptr_t address);
    size_t records() const;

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
    void touch(Piece& piece, Use use, const Clock& clock);
    // True if the race is certain.
    bool judge(const Use& earlier, const Use& later);

    const Order& order_;
    Journal& journal_;
    Pieces pieces_;
    // Most addresses that we are asked about start a piece. Between two questions the program has
    // pushed the tree out of the CPU's cache, so a search would miss at every level.
    std::array<std::pair<uintptr_t, Pieces::iterator>, 4096> starts_;
    uint64_t serial_ = 0;
};

}  // namespace check
