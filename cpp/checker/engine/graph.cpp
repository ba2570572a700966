#include "checker/engine/graph.h"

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
    for (auto each = overwritten_.begin(); each != overwritten_.end();) {
        const bool is_gone = !each->first->live || range.overlaps(each->first->range);
        each = is_gone ? overwritten_.erase(each) : std::next(each);
    }
}

bool StaleGraphs::is_reserved(const Block& block) const {
    static const Name torch = intern("torch");
    const auto next = reserved_.upper_bound(block.range.begin);
    return (next != reserved_.begin() && std::prev(next)->second > block.range.begin) ||
           (block.in_capture && block.pool == torch);
}

// A temporary of the capture itself is always freed, and does no harm until someone else has it.
void StaleGraphs::check_freed(Use captured, Use replayed, const Capture::Owner& owner) {
    const bool is_bare = owner.touch.range.begin == owner.touch.range.end;
    const Range reach = is_bare && !owner.block->maybe_divided
                            ? Range{owner.touch.range.begin, owner.bytes.end}
                            : owner.touch.range.within(owner.bytes);
    memory_.for_each_block(reach, [&](Range, const auto& block) {
        if (block->live && !block->in_capture && !block->maybe_divided) replayed.block = block;
    });
    const bool certain =
        !owner.block->in_capture || replayed.block != owner.block || !memory_.block_at(reach.begin);
    journal_.race(Race::stale_graph, certain, captured, replayed);
}

// An array that only this graph has written is one of its results, perhaps by a write that we
// missed.
void StaleGraphs::note_overwrites(Use captured, Use replayed, Key graph) {
    const Range known = captured.known();
    if (known.begin == known.end) return;
    memory_.for_each_block(known, [&](Range bytes, const auto& block) {
        if (!block->live || !block->writer || block->writer == graph) return;
        replayed.block = block;
        overwritten_.insert_or_assign(block.get(),
                                      Overwrite{captured, replayed, known.within(bytes)});
    });
}

void StaleGraphs::check_read(const Touch& touch, const Block& block) {
    const auto found = overwritten_.find(&block);
    if (found == overwritten_.end() || (touch.effect != Effect::reads && !touch.is_update)) return;
    const auto& [captured, replayed, bytes] = found->second;
    if (!touch.sure || !touch.known().overlaps(bytes)) return;
    journal_.race(Race::stale_graph, true, captured, replayed);
    overwritten_.erase(found);
}

void StaleGraphs::check_replay(const Capture& capture, Key graph, const Order::Stream& stream,
                               Site site) {
    for (const Capture::Owner& owner : capture.owners) {
        if (owner.block->live && !owner.is_vouched_for) check_read(owner.touch, *owner.block);
    }
    for (const Capture::Owner& owner : capture.owners) {
        if (owner.block->live && owner.touch.effect != Effect::reads) {
            overwritten_.erase(owner.block.get());
            if (owner.block->in_capture) owner.block->writer = graph;
        }
        if (owner.block->live || !owner.touch.sure || owner.is_vouched_for) continue;
        const bool has_its_pool = is_reserved(*owner.block);
        if (has_its_pool && (owner.touch.effect != Effect::writes || owner.touch.is_workspace))
            continue;
        const Use captured = use_of(capture, owner);
        Use replayed = captured;
        replayed.stream = stream.key;
        replayed.stream_kind = stream.kind;
        replayed.site = site;
        has_its_pool ? note_overwrites(captured, replayed, graph)
                     : check_freed(captured, replayed, owner);
    }
}

// A program may keep a temporary's address on purpose, so a read counts only from a block's start.
void StaleGraphs::check_work(const Work& work) {
    if (overwritten_.empty()) return;
    for (const Touch& touch : work.touches) {
        const Block* block = memory_.block_at(touch.range.begin);
        if (block && block->live && block->range.begin == touch.range.begin)
            check_read(touch, *block);
    }
    for (const Touch& touch : work.touches) {
        if (touch.effect != Effect::reads) overwritten_.erase(memory_.block_at(touch.range.begin));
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
