// What a capture tells of a graph's node: its line, and whose memory it touches.
#pragma once

#include "checker/engine/memory.h"

namespace check {

struct Capture {
    struct Owner {
        Touch touch;
        Range bytes;  // that it had there
        std::shared_ptr<Block> block;
        // The graph's maker sees to it that the right array is there at each replay.
        bool is_vouched_for = false;
    };

    Capture(Work work, Key stream, Site site, Memory& memory);

    Work work;
    Key stream;
    Site site;
    uint64_t serial;
    std::vector<Owner> owners;
};

// A graph goes on using the addresses that it captured, whoever has them now.
class StaleGraphs {
public:
    StaleGraphs(Memory& memory, Journal& journal) : memory_(memory), journal_(journal) {}

    // A pool gives these bytes to graphs alone, so that a free there takes nothing from a graph.
    void reserve(Range range) { reserved_[range.begin] = range.end; }
    void forget(Range range);
    // For each node of the graph, in order.
    void check_replay(const Capture& capture, Key graph, const Order::Stream& stream, Site site);
    // For work outside graphs.
    void check_work(const Work& work);

private:
    // A replay has written a temporary of its own over an array that has those bytes now. That is
    // how graphs share a pool, and does harm only if the array's old values are then read.
    struct Overwrite {
        Use captured, replayed;
        Range bytes;
    };

    bool is_reserved(const Block& block) const;
    void check_freed(Use captured, Use replayed, const Capture::Owner& owner);
    void note_overwrites(Use captured, Use replayed, Key graph);
    void check_read(const Touch& touch, const Block& block);

    Memory& memory_;
    Journal& journal_;
    std::map<uintptr_t, uintptr_t> reserved_;
    std::map<const Block*, Overwrite> overwritten_;
};

struct Vertex {
    const Capture* capture;     // null for a node that is only part of the order
    std::vector<size_t> after;  // indices
};

// Finds the races between nodes that no path of edges orders.
void check_branches(const std::vector<Vertex>& vertices, Journal& journal);

}  // namespace check
