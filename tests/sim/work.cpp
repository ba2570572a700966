// Queued work, happens-before, and races.
#include <algorithm>
#include <chrono>

#include "state.h"

namespace sim {
namespace {

auto& busy = *new std::set<CUstream>;

bool has_completed(const Clock& clock) {
    return std::all_of(clock.begin(), clock.end(),
                       [](const auto& entry) { return entry.first->completed >= entry.second; });
}

void check_access(Block& block, const Block::Access& now, const Clock& after) {
    const Work::Touch& mine = now.touch;
    if (block.freed) note_violation("memory is used after its free");
    if (mine.address + mine.size > uintptr_t(block.data) + block.size) {
        violate("an access runs past the end of its block", CUDA_ERROR_INVALID_VALUE);
    }
    const auto check_and_retire = [&](const Block::Access& old) {
        if (old.tick <= old.stream->seen_by_host) return true;
        const Work::Touch& theirs = old.touch;
        if (theirs.address >= mine.address + mine.size || mine.address >= theirs.address + theirs.size) {
            return false;
        }
        const auto known = after.find(old.stream);
        const bool ordered = old.stream == now.stream || (known != after.end() && known->second >= old.tick);
        if (!ordered && (mine.write || theirs.write)) {
            note_violation(std::string("race: a ") + (mine.write ? "write or free" : "read") + " on stream " +
                           std::to_string(now.stream->id) + " is not ordered after a " +
                           (theirs.write ? "write" : "read") + " on stream " + std::to_string(old.stream->id));
        }
        const bool covered = mine.address <= theirs.address && mine.address + mine.size >= theirs.address + theirs.size;
        return ordered && covered && (mine.write || !theirs.write);
    };
    auto& accesses = block.accesses;
    accesses.erase(std::remove_if(accesses.begin(), accesses.end(), check_and_retire), accesses.end());
    accesses.push_back(now);
}

}  // namespace

void join(Clock& into, const Clock& other) {
    for (auto [stream, tick] : other) into[stream] = std::max(into[stream], tick);
    for (auto entry = into.begin(); entry != into.end();) {
        entry = entry->second <= entry->first->seen_by_host ? into.erase(entry) : std::next(entry);
    }
}

Clock position(CUstream stream) {
    CUcontext context = stream->context;
    if (stream == context->legacy) {
        if (CaptureSession* capture = blocking_capture(context)) {
            invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
        }
        for (CUstream other : context->streams) {
            if (other->blocking && other != stream) join(stream->clock, other->clock);
        }
    } else if (stream->blocking) {
        join(stream->clock, context->legacy->clock);
    }
    return stream->clock;
}

Clock position(CUcontext context) {
    Clock clock;
    for (CUcontext green : context->greens) join(clock, position(green));
    for (auto entry = context->streams.begin(); entry != context->streams.end();) {
        CUstream stream = *entry;
        join(clock, stream->clock);
        const bool gone = stream->dead && stream->seen_by_host == stream->queued;
        entry = gone ? context->streams.erase(entry) : std::next(entry);
    }
    return clock;
}

std::shared_ptr<Block> block_at(uintptr_t address) {
    auto next = blocks.upper_bound(address);
    if (next == blocks.begin()) return nullptr;
    const auto& [start, block] = *std::prev(next);
    return address < start + block->size ? block : nullptr;
}

void enqueue(CUstream stream, const Work& work) {
    if (stream->capture) {
        CUgraph graph = stream->capture->graph;
        graph->work.push_back(work);
        stream->leaves = {&graph->nodes.emplace_back(CUgraphNode_st{stream->leaves})};
        return;
    }
    join(stream->clock, work.after);
    const Clock after = position(stream);
    std::vector<std::shared_ptr<Block>> touched;
    for (const Work::Touch& touch : work.touches) {
        auto block = block_at(touch.address);
        if (!block) violate("memory is used after its free, or was never allocated", CUDA_ERROR_INVALID_VALUE);
        const int device = stream->context->device;
        if (block->kind == Block::pool && block->device != device && !work.reaches_any_gpu &&
            !(block->source && block->source->peers.count(device)))
            violate("a pool has not granted this GPU access", CUDA_ERROR_ILLEGAL_ADDRESS);
        check_access(*block, {stream, stream->queued + 1, touch}, after);
        touched.push_back(block);
    }
    stream->clock[stream] = ++stream->queued;
    stream->pending.push_back({after, [run = work.run, touched] { return run(); }});
    busy.insert(stream);
}

void make_progress() {
    for (bool moved = true; moved;) {
        moved = false;
        for (auto entry = busy.begin(); entry != busy.end();) {
            auto& pending = (*entry)->pending;
            while (!pending.empty() && has_completed(pending.front().after) && pending.front().run()) {
                pending.pop_front();
                ++(*entry)->completed;
                moved = true;
            }
            entry = pending.empty() ? busy.erase(entry) : std::next(entry);
        }
    }
}

bool observe(const Clock& clock) {
    if (!has_completed(clock)) return false;
    for (auto [stream, tick] : clock) stream->seen_by_host = std::max(stream->seen_by_host, tick);
    return true;
}

void wait_for(const Clock& clock) {
    for (make_progress(); !observe(clock); make_progress()) {
        mutex.unlock();
        std::this_thread::sleep_for(std::chrono::microseconds(100));
        mutex.lock();
    }
    const auto is_over = [](const Withheld& each) { return each.tick <= each.stream->seen_by_host; };
    withheld.erase(std::remove_if(withheld.begin(), withheld.end(), is_over), withheld.end());
}

}  // namespace sim
