// Reads a graph's nodes from the driver, and from what their capture told.
#pragma once

#include "checker/watch/calls.h"

namespace check {

struct Node {
    CUgraphNode handle;
    CUgraphNode root;  // itself, or the node of the top graph that it is inside
    Work work = {};
    // Only for the top graph. A library that assembles graphs from captured parts, as XLA does,
    // checks their addresses itself before each replay.
    std::shared_ptr<const Capture> capture = {};
    std::vector<CounterStep> counter_steps = {};
    CUevent awaited = nullptr, recorded = nullptr;
    bool calls_host = false, is_enabled = true;
};
using Nodes = std::vector<Node>;

// `root` is null for a top graph.
Nodes read_graph(CUgraph graph, CUgraphNode root);
// The top graph's nodes and edges. Empty if it has no captured branches.
std::vector<Vertex> read_branches(const Nodes& nodes);

// What its capture told no longer holds.
void forget_capture(CUgraph graph);
void forget_capture(CUgraphNode node);
void forget_captures();

Work work_of(const CUDA_KERNEL_NODE_PARAMS& launch);
Work work_of(const CUDA_MEMCPY3D& copy);
Work work_of(const CUDA_MEMSET_NODE_PARAMS& fill);

}  // namespace check
