#include "_check/engine/graph.h"

#include <atomic>
#include <queue>
#include <set>

namespace check {
namespace {

// Along the edges, and otherwise as they were captured, which is how blocks followed each other.
std::vector<size_t> in_order(const std::vector<Vertex>& vertices) {
    using Ready = std::pair<uint64_t, size_t>;
    std::priority_queue<Ready, std::vector<Ready>, std::greater<>> ready;
    const auto make_ready = [&](size_t index) {
        ready.emplace(vertices[index].capture ? vertices[index].capture->serial : 0, index);
    };
    std::vector<std::vector<size_t>> followers(vertices.size());
    std::vector<size_t> awaited(vertices.size()), order;
    for (size_t index = 0; index < vertices.size(); ++index) {
        for (const size_t before : vertices[index].after) followers[before].push_back(index);
        awaited[index] = vertices[index].after.size();
        if (!awaited[index]) make_ready(index);
    }
    while (!ready.empty()) {
        order.push_back(ready.top().second);
        ready.pop();
        for (const size_t follower : followers[order.back()]) {
            if (!--awaited[follower]) make_ready(follower);
        }
    }
    return order;
}

Use use_of(const Capture& capture, const Capture::Owner& owner) {
    return {owner.touch,
            {},
            capture.stream,
            StreamKind::non_blocking,
            capture.work.name,
            capture.work.operation,
            true,
            capture.site,
            owner.block,
            false,
            0};
}

}  // namespace

Capture::Capture(Work given, Key stream, Site site, Memory& memory)
    : work(std::move(given)), stream(stream), site(site) {
    static std::atomic<uint64_t> captures{0};
    serial = ++captures;
    for (const Touch& touch : work.touches) {
        memory.for_each_block(touch.reach(), [&](Range bytes, const auto& block) {
            if (block->live) owners.push_back({touch, bytes, block});
        });
    }
}

void StaleGraphs::forget(Range range) {
    reserved_.erase(reserved_.lower_bound(range.begin), reserved_.lower_bound(range.end));
}

bool StaleGraphs::is_reserved(const Block& block) const {
    static const Name torch = intern("torch");
    const auto next = reserved_.upper_bound(block.range.begin);
    return (next != reserved_.begin() && std::prev(next)->second > block.range.begin) ||
           (block.in_capture && block.pool == torch);
}

// A temporary of the capture itself is always freed, and does no harm until someone else has it.
void StaleGraphs::check_replay(const Capture& capture, const Order::Stream& stream, Site site) {
    for (const Capture::Owner& owner : capture.owners) {
        if (owner.block->live || !owner.touch.sure || is_reserved(*owner.block)) continue;
        const Use captured = use_of(capture, owner);
        Use replayed = captured;
        replayed.stream = stream.key;
        replayed.stream_kind = stream.kind;
        replayed.site = site;
        const bool is_bare = owner.touch.range.begin == owner.touch.range.end;
        const Range reach = is_bare && !owner.block->maybe_divided
                                ? Range{owner.touch.range.begin, owner.bytes.end}
                                : owner.touch.range.within(owner.bytes);
        memory_.for_each_block(reach, [&](Range, const auto& block) {
            if (block->live && !block->in_capture && !block->maybe_divided) replayed.block = block;
        });
        const bool certain = !owner.block->in_capture || replayed.block != owner.block ||
                             !memory_.block_at(reach.begin);
        journal_.race(Race::stale_graph, certain, captured, replayed);
    }
}

// Runs the nodes on an engine of their own, with a stream for each chain of them.
void check_branches(const std::vector<Vertex>& vertices, Journal& journal) {
    Order order;
    Judge judge(order, journal);
    const auto memory = std::make_unique<Memory>(order, judge, journal);
    std::set<std::pair<const Block*, uintptr_t>> placed;
    std::vector<Order::Stream*> ending_at(vertices.size());
    for (const size_t index : in_order(vertices)) {
        const auto& [capture, after] = vertices[index];
        Order::Stream*& stream = ending_at[index];
        for (auto before = after.begin(); !stream && before != after.end(); ++before)
            std::swap(stream, ending_at[*before]);
        if (!stream) stream = &order.open(index, 0, StreamKind::non_blocking);
        for (const size_t before : after) order.wait(*stream, before);
        order.record(index, *stream);
        if (!capture) continue;
        for (const Capture::Owner& owner : capture->owners) {
            if (!placed.emplace(owner.block.get(), owner.bytes.begin).second) continue;
            Block copy = *owner.block;
            copy.range = owner.bytes;
            if (!copy.in_capture) copy.uses += 2;  // its first use was not in the graph
            memory->allocate(std::move(copy));
        }
        stream->key = capture->stream;
        memory->run(capture->work, *stream, capture->site, true);
    }
}

}  // namespace check
