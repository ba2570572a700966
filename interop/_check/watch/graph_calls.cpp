// Graphs. A replay counts as one piece of work, which touches whatever its nodes do.
#include "_check/watch/calls.h"

namespace check {
namespace {

struct Node {
    CUgraphNode handle;
    CUgraphNode root;  // itself, or the node of the top graph that it is inside
    Work work = {};
    CUevent awaited = nullptr, recorded = nullptr;
    bool is_enabled = true;
};
using Nodes = std::vector<Node>;

// Both are under Watched. A capture tells more than the node does: which operation made it.
auto& captured = *new std::unordered_map<CUgraph, std::unordered_map<CUgraphNode, Work>>;
auto& instances = *new std::unordered_map<CUgraphExec, Nodes>;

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

std::optional<Work> work_at_capture(CUgraph graph, CUgraphNode node) {
    const Watched lock;
    const auto works = captured.find(graph);
    if (works == captured.end()) return {};
    const auto found = works->second.find(node);
    return found == works->second.end() ? std::optional<Work>() : found->second;
}

void read_graph(CUgraph graph, CUgraphNode root, Nodes& into);

// False if the driver would not tell.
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
    CUgraph child;
    switch (type) {
        case CU_GRAPH_NODE_TYPE_KERNEL:
            return take(DRIVER(cuGraphKernelNodeGetParams, node.handle, &launch), launch);
        case CU_GRAPH_NODE_TYPE_MEMCPY:
            return take(DRIVER(cuGraphMemcpyNodeGetParams, node.handle, &copy), copy);
        case CU_GRAPH_NODE_TYPE_MEMSET:
            return take(DRIVER(cuGraphMemsetNodeGetParams, node.handle, &fill), fill);
        case CU_GRAPH_NODE_TYPE_WAIT_EVENT:
            return !DRIVER(cuGraphEventWaitNodeGetEvent, node.handle, &node.awaited);
        case CU_GRAPH_NODE_TYPE_EVENT_RECORD:
            return !DRIVER(cuGraphEventRecordNodeGetEvent, node.handle, &node.recorded);
        case CU_GRAPH_NODE_TYPE_GRAPH:
            if (DRIVER(cuGraphChildGraphNodeGetGraph, node.handle, &child)) return false;
            return read_graph(child, node.root, children), true;
        default:
            return type != CU_GRAPH_NODE_TYPE_CONDITIONAL;
    }
}

void read_graph(CUgraph graph, CUgraphNode root, Nodes& into) {
    size_t count = 0;
    DRIVER(cuGraphGetNodes, graph, nullptr, &count);
    std::vector<CUgraphNode> handles(count);
    if (count) DRIVER(cuGraphGetNodes, graph, handles.data(), &count);
    for (const CUgraphNode handle : handles) {
        Node node{handle, root ? root : handle};
        if (std::optional<Work> work = work_at_capture(graph, handle)) {
            node.work = std::move(*work);
        } else if (!read_node(node, into)) {
            note_unseen("the work in some nodes of a graph, such as its loops and branches");
        }
        into.push_back(std::move(node));
    }
}

void instantiated(CUgraphExec instance, CUgraph graph) {
    Nodes nodes;
    read_graph(graph, nullptr, nodes);
    const Watched lock;
    // After an update, nodes still go by the handles of the first graph.
    Nodes& known = instances[instance];
    for (size_t index = 0; known.size() == nodes.size() && index < nodes.size(); ++index) {
        nodes[index].handle = known[index].handle;
        nodes[index].root = known[index].root;
    }
    known = std::move(nodes);
}

template <class Change>
void change_node(CUgraphExec instance, CUgraphNode handle, Change change) {
    const Watched lock;
    for (Node& node : instances[instance]) {
        if (node.handle == handle) return change(node);
    }
}

void replace_child(CUgraphExec instance, CUgraphNode root, Nodes children) {
    const Watched lock;
    Nodes& nodes = instances[instance];
    const auto is_inside = [&](const Node& node) { return node.root == root; };
    nodes.erase(std::remove_if(nodes.begin(), nodes.end(), is_inside), nodes.end());
    nodes.insert(nodes.end(), children.begin(), children.end());
}

void launched(const Call& call, CUgraphExec instance, CUstream handle) {
    const std::optional<Key> key = running_stream(call, handle);
    const Site site = current_site();
    const Watched engine;
    Order::Stream* stream = key ? engine->order.find(*key) : nullptr;
    if (!stream) return;
    const Nodes& nodes = instances[instance];
    for (const Node& node : nodes) {
        if (node.awaited) engine->order.wait(*stream, key_of(node.awaited));
    }
    engine->order.step(*stream);
    engine->journal.count_work();
    for (const Node& node : nodes) {
        if (node.is_enabled) engine->memory.run(node.work, *stream, site, true);
    }
    for (const Node& node : nodes) {
        if (node.recorded) engine->order.record(key_of(node.recorded), *stream);
    }
}

}  // namespace

void remember_captured(CUstream stream, const Work& work) {
    CUstreamCaptureStatus status;
    CUgraph graph;
    const CUgraphNode* latest;
    const CUgraphEdgeData* edges;
    size_t count = 0;
    if (DRIVER(cuStreamGetCaptureInfo, stream, &status, nullptr, &graph, &latest, &edges, &count) ||
        status != CU_STREAM_CAPTURE_STATUS_ACTIVE || count != 1)
        return;
    const Watched lock;
    captured[graph][latest[0]] = work;
}

void add_graph_handlers(Handlers& handlers) {
    for (const char* symbol : {"cuGraphInstantiate", "cuGraphInstantiate_v2",
                               "cuGraphInstantiateWithFlags", "cuGraphInstantiateWithParams"}) {
        ON_SYMBOL(
            symbol, (CUgraphExec*, CUgraph), after_success,
            [](const Call&, CUgraphExec* made, CUgraph graph) { instantiated(*made, graph); });
    }
    ON(cuGraphExecUpdate, after_success,
       [](const Call&, CUgraphExec instance, CUgraph graph, auto) {
           instantiated(instance, graph);
       });
    ON(cuGraphLaunch, after_success, launched);
    ON(cuGraphExecDestroy, before, [](const Call&, CUgraphExec instance) {
        const Watched lock;
        instances.erase(instance);
    });
    ON(cuGraphDestroy, before, [](const Call&, CUgraph graph) {
        const Watched lock;
        captured.erase(graph);
    });

    const auto edited = [](const Call&, CUgraphNode node, auto...) {
        const Watched lock;
        for (auto& [_, works] : captured) works.erase(node);
    };
    ON(cuGraphKernelNodeSetParams, after_success, edited);
    ON(cuGraphMemcpyNodeSetParams, after_success, edited);
    ON(cuGraphMemsetNodeSetParams, after_success, edited);
    ON(cuGraphNodeSetParams, after_success, edited);
    ON(cuGraphDestroyNode, before, edited);

    const auto updated = [](const Call&, CUgraphExec instance, CUgraphNode handle,
                            const auto* parameters, auto...) {
        Work work = work_of(*parameters);
        change_node(instance, handle, [&](Node& node) { node.work = std::move(work); });
    };
    ON(cuGraphExecKernelNodeSetParams, after_success, updated);
    ON(cuGraphExecMemcpyNodeSetParams, after_success, updated);
    ON(cuGraphExecMemsetNodeSetParams, after_success, updated);
    const auto has_new_event = [](const Call&, CUgraphExec instance, CUgraphNode handle,
                                  CUevent event) {
        change_node(instance, handle,
                    [&](Node& node) { (node.awaited ? node.awaited : node.recorded) = event; });
    };
    ON(cuGraphExecEventWaitNodeSetEvent, after_success, has_new_event);
    ON(cuGraphExecEventRecordNodeSetEvent, after_success, has_new_event);
    ON(cuGraphNodeSetEnabled, after_success,
       [](const Call&, CUgraphExec instance, CUgraphNode handle, unsigned is_enabled) {
           change_node(instance, handle, [&](Node& node) { node.is_enabled = is_enabled; });
       });
    ON(cuGraphExecChildGraphNodeSetParams, after_success,
       [](const Call&, CUgraphExec instance, CUgraphNode root, CUgraph child) {
           Nodes children;
           read_graph(child, root, children);
           replace_child(instance, root, std::move(children));
       });
    ON(cuGraphExecNodeSetParams, after_success,
       [](const Call&, CUgraphExec instance, CUgraphNode handle, auto) {
           change_node(instance, handle, [](Node& node) { node.work = {}; });
           note_unseen("the work of graph nodes that cuGraphExecNodeSetParams changed");
       });
}

}  // namespace check
