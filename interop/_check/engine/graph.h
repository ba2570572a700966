// What a capture tells of a graph's node: its line, and whose memory it touches.
#pragma once

#include "_check/engine/memory.h"

namespace check {

struct Capture {
    struct Owner {
        Touch touch;
        Range bytes;  // that it had there
        std::shared_ptr<Block> block;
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
    void check_replay(const Capture& capture, const Order::Stream& stream, Site site);

private:
    bool is_reserved(const Block& block) const;

    Memory& memory_;
    Journal& journal_;
    std::map<uintptr_t, uintptr_t> reserved_;
};

struct Vertex {
    const Capture* capture;     // null for a node that is only part of the order
    std::vector<size_t> after;  // indices
};

// Finds the races between nodes that no path of edges orders.
void check_branches(const std::vector<Vertex>& vertices, Journal& journal);

}  // namespace check
