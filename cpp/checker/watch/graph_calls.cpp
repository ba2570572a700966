// Graphs. To other streams a replay is one piece of work, which touches whatever its nodes do.
#include <set>

#include "checker/engine/erase_if.h"
#include "checker/watch/graph_nodes.h"

namespace check {
namespace {

// Both are under Watched.
auto& instances = *new std::unordered_map<CUgraphExec, Nodes>;
auto& capturing = *new std::multiset<CUstream>;

void instantiated(CUgraphExec instance, CUgraph graph) {
    Nodes nodes = read_graph(graph, nullptr);
    const std::vector<Vertex> branches = read_branches(nodes);
    const Watched engine;
    if (!branches.empty()) check_branches(branches, engine->journal);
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
    erase_if(nodes, [&](const Node& node) { return node.root == root; });
    nodes.insert(nodes.end(), children.begin(), children.end());
}

// The driver starts a replay only after the one before it, on whichever stream.
void replay(Engine& engine, CUgraphExec instance, Order::Stream& stream, Site site) {
    const Nodes& nodes = instances[instance];
    const auto run_counters = [&](const Node& node, bool writes) {
        for (const CounterStep& step : node.counter_steps) {
            if ((step.kind == CounterStep::write) == writes) engine.run(step, stream);
        }
    };
    for (const Node& node : nodes) {
        if (node.awaited) engine.order.wait(stream, key_of(node.awaited));
        run_counters(node, false);
    }
    engine.order.wait(stream, key_of(instance));
    engine.journal.count_work();
    for (const Node& node : nodes) {
        if (!node.is_enabled) continue;
        if (node.capture)
            engine.stale_graphs.check_replay(*node.capture, key_of(instance), stream, site);
        engine.touch(node.work, stream, site, true);
    }
    engine.order.record(key_of(instance), stream);
    for (const Node& node : nodes) {
        if (node.recorded) engine.order.record(key_of(node.recorded), stream);
        run_counters(node, true);
    }
}

bool calls_host(CUgraphExec instance) {
    const Watched engine;
    if (!instances.count(instance))
        engine->journal.unseen(intern("the work of graphs that were made before the check"));
    const Nodes& nodes = instances[instance];
    return std::any_of(nodes.begin(), nodes.end(), [](const Node& at) { return at.calls_host; });
}

void launched(const Call& call, CUgraphExec instance, CUstream handle) {
    if (call.result || calls_host(instance)) around_host_function(call, handle);
    if (!call.result) return before_work(call, handle);
    if (*call.result) return;
    const Site site = current_site();
    on_stream(call, handle,
              [&](Engine& engine, auto& stream) { replay(engine, instance, stream, site); });
    after_work(call, handle);
}

void count_capture(const Call& call, CUstream stream, bool begins) {
    stream = explicit_handle(call, stream);
    const Watched engine;
    begins ? void(capturing.insert(stream)) : void(capturing.extract(stream));
    engine->captures = capturing.size();
}

}  // namespace

void forget_graphs() {
    forget_captures();
    const Watched lock;
    instances.clear();
    capturing.clear();
}

void add_graph_handlers(Handlers& handlers) {
    for (const char* symbol : {"cuStreamBeginCapture_v2", "cuStreamBeginCaptureToGraph"}) {
        ON_SYMBOL(symbol, (CUstream), after_success,
                  [](const Call& call, CUstream stream) { count_capture(call, stream, true); });
    }
    ON(cuStreamEndCapture, before,
       [](const Call& call, CUstream stream, CUgraph*) { count_capture(call, stream, false); });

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
    ON(cuGraphLaunch, always, launched);
    ON(cuGraphExecDestroy, before, [](const Call&, CUgraphExec instance) {
        const Watched engine;
        instances.erase(instance);
        engine->order.forget_event(key_of(instance));
    });
    ON(cuGraphDestroy, before, [](const Call&, CUgraph graph) { forget_capture(graph); });

    const auto edited = [](const Call&, CUgraphNode node, auto...) { forget_capture(node); };
    ON(cuGraphKernelNodeSetParams, after_success, edited);
    ON(cuGraphMemcpyNodeSetParams, after_success, edited);
    ON(cuGraphMemsetNodeSetParams, after_success, edited);
    ON(cuGraphNodeSetParams, after_success, edited);
    ON(cuGraphDestroyNode, before, edited);

    const auto updated = [](const Call&, CUgraphExec instance, CUgraphNode handle,
                            const auto* parameters, auto...) {
        Work work = work_of(*parameters);
        change_node(instance, handle, [&](Node& node) {
            node.work = std::move(work);
            node.capture = nullptr;
        });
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
    ON(cuGraphExecBatchMemOpNodeSetParams, after_success,
       [](const Call&, CUgraphExec instance, CUgraphNode handle, const auto* batch) {
           auto steps = counter_steps(batch->paramArray, batch->count);
           change_node(instance, handle,
                       [&](Node& node) { node.counter_steps = std::move(steps); });
       });
    ON(cuGraphExecChildGraphNodeSetParams, after_success,
       [](const Call&, CUgraphExec instance, CUgraphNode root, CUgraph child) {
           replace_child(instance, root, read_graph(child, root));
       });
    ON(cuGraphExecNodeSetParams, after_success,
       [](const Call&, CUgraphExec instance, CUgraphNode handle, auto) {
           change_node(instance, handle, [](Node& node) { node = {node.handle, node.root}; });
           note_unseen("the work of graph nodes that cuGraphExecNodeSetParams changed");
       });
}

}  // namespace check
