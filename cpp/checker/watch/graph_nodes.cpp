#include "checker/watch/graph_nodes.h"

namespace check {
namespace {

using Captures = std::unordered_map<CUgraphNode, std::shared_ptr<const Capture>>;
auto& captured = *new std::unordered_map<CUgraph, Captures>;  // under Watched

std::shared_ptr<const Capture> capture_of(CUgraph graph, CUgraphNode node) {
    const Watched lock;
    const auto all = captured.find(graph);
    if (all == captured.end()) return nullptr;
    const auto found = all->second.find(node);
    return found == all->second.end() ? nullptr : found->second;
}

// False if the driver would not tell, or we do not know the type.
bool read_node(Node& node, Nodes& children) {
    CUgraphNodeType type;
    if (DRIVER(cuGraphNodeGetType, node.handle, &type)) return false;
    const auto take = [&](CUresult status, const auto& parameters) {
        if (!status) node.work = work_of(parameters);
        return !status;
    };
    CUDA_KERNEL_NODE_PARAMS launch{};
    CUDA_MEMCPY3D copy{};
    CUDA_MEMSET_NODE_PARAMS fill{};
    CUDA_BATCH_MEM_OP_NODE_PARAMS batch{};
    CUgraph child;
    switch (type) {
        case CU_GRAPH_NODE_TYPE_KERNEL:
            return take(DRIVER(cuGraphKernelNodeGetParams, node.handle, &launch), launch);
        case CU_GRAPH_NODE_TYPE_MEMCPY:
            return take(DRIVER(cuGraphMemcpyNodeGetParams, node.handle, &copy), copy);
        case CU_GRAPH_NODE_TYPE_MEMSET:
            return take(DRIVER(cuGraphMemsetNodeGetParams, node.handle, &fill), fill);
        case CU_GRAPH_NODE_TYPE_BATCH_MEM_OP:
            if (DRIVER(cuGraphBatchMemOpNodeGetParams, node.handle, &batch)) return false;
            node.counter_steps = counter_steps(batch.paramArray, batch.count);
            return true;
        case CU_GRAPH_NODE_TYPE_WAIT_EVENT:
            return !DRIVER(cuGraphEventWaitNodeGetEvent, node.handle, &node.awaited);
        case CU_GRAPH_NODE_TYPE_EVENT_RECORD:
            return !DRIVER(cuGraphEventRecordNodeGetEvent, node.handle, &node.recorded);
        case CU_GRAPH_NODE_TYPE_GRAPH:
            if (DRIVER(cuGraphChildGraphNodeGetGraph, node.handle, &child)) return false;
            for (Node& each : read_graph(child, node.root)) children.push_back(std::move(each));
            return true;
        case CU_GRAPH_NODE_TYPE_HOST:
            return node.calls_host = true;
        case CU_GRAPH_NODE_TYPE_MEM_ALLOC:
        case CU_GRAPH_NODE_TYPE_MEM_FREE:
            note_unseen("memory that a graph allocates for itself");
            return true;
        default:
            return type == CU_GRAPH_NODE_TYPE_EMPTY;
    }
}

std::optional<std::vector<CUgraphNode>> dependencies_of(CUgraphNode node) {
    size_t count = 0;
    if (DRIVER(cuGraphNodeGetDependencies, node, nullptr, nullptr, &count)) return {};
    std::vector<CUgraphNode> nodes(count);
    std::vector<CUgraphEdgeData> edges(count);
    if (count && DRIVER(cuGraphNodeGetDependencies, node, nodes.data(), edges.data(), &count))
        return {};
    return nodes;
}

}  // namespace

Work work_of(const CUDA_KERNEL_NODE_PARAMS& launch) {
    const CUfunction function =
        launch.func ? launch.func : reinterpret_cast<CUfunction>(launch.kern);
    return kernel_work(function, launch.kernelParams, launch.extra, nullptr);
}

Work work_of(const CUDA_MEMCPY3D& copy) { return copy_work(intern("a copy"), copy); }

Work work_of(const CUDA_MEMSET_NODE_PARAMS& fill) {
    return fill_work(intern("a fill"), fill.dst, fill.width * fill.elementSize, fill.height,
                     fill.pitch);
}

void remember_captured(CUstream stream, Work work) {
    CUstreamCaptureStatus status;
    CUgraph graph;
    const CUgraphNode* latest;
    const CUgraphEdgeData* edges;
    size_t count = 0;
    if (DRIVER(cuStreamGetCaptureInfo, stream, &status, nullptr, &graph, &latest, &edges, &count) ||
        status != CU_STREAM_CAPTURE_STATUS_ACTIVE || count != 1)
        return;
    work.is_awaited = false;
    const Site site = current_site();
    const Watched engine;
    auto capture = std::make_shared<Capture>(std::move(work), key_of(stream), site, engine->memory);
    for (Capture::Owner& owner : capture->owners) {
        const auto has = [&](uintptr_t input) { return owner.block->range.has(input); };
        owner.is_vouched_for =
            vouched_inputs && (owner.block->in_capture ||
                               std::any_of(vouched_inputs->begin(), vouched_inputs->end(), has));
    }
    captured[graph][latest[0]] = std::move(capture);
}

void forget_capture(CUgraph graph) {
    const Watched lock;
    captured.erase(graph);
}

void forget_captures() {
    const Watched lock;
    captured.clear();
}

void forget_capture(CUgraphNode node) {
    const Watched lock;
    for (auto& [_, all] : captured) all.erase(node);
}

Nodes read_graph(CUgraph graph, CUgraphNode root) {
    size_t count = 0;
    DRIVER(cuGraphGetNodes, graph, nullptr, &count);
    std::vector<CUgraphNode> handles(count);
    if (count) DRIVER(cuGraphGetNodes, graph, handles.data(), &count);
    Nodes nodes;
    for (const CUgraphNode handle : handles) {
        Node node{handle, root ? root : handle};
        if (const auto capture = capture_of(graph, handle)) {
            node.work = capture->work;
            if (!root) node.capture = capture;
        } else if (!read_node(node, nodes)) {
            note_unseen("the work in some nodes of a graph, such as its loops and conditions");
        }
        discover(node.work);
        node.work.call = 0;
        nodes.push_back(std::move(node));
    }
    // The driver promises no order, and a replay is checked in that of the capture.
    std::stable_sort(nodes.begin(), nodes.end(), [](const Node& left, const Node& right) {
        return (left.capture ? left.capture->serial : 0) <
               (right.capture ? right.capture->serial : 0);
    });
    return nodes;
}

std::vector<Vertex> read_branches(const Nodes& nodes) {
    std::unordered_map<CUgraphNode, size_t> indices;
    std::vector<Vertex> vertices;
    bool has_captures = false;
    for (const Node& node : nodes) {
        if (node.handle != node.root) continue;
        indices[node.handle] = vertices.size();
        vertices.push_back({node.capture.get(), {}});
        has_captures |= bool(node.capture);
    }
    if (!has_captures) return {};
    // In a chain, no two nodes have the same one before them, or none.
    std::vector<bool> is_followed(vertices.size() + 1);
    bool has_branches = false;
    for (const auto& [handle, index] : indices) {
        const auto dependencies = dependencies_of(handle);
        if (!dependencies) {
            note_unseen("the order among a graph's nodes, which the driver would not tell");
            return {};
        }
        std::vector<size_t>& after = vertices[index].after;
        for (const CUgraphNode each : *dependencies) after.push_back(indices.at(each));
        const size_t before = after.empty() ? vertices.size() : after[0];
        has_branches |= after.size() > 1 || is_followed[before];
        is_followed[before] = true;
    }
    if (!has_branches) vertices.clear();
    return vertices;
}

}  // namespace check
