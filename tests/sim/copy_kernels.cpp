// interop's copy and fill kernels: their own source, run one thread after another.
#include <cstring>

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include "../../cpp/core/copy/direct.cuh"
#include "../../cpp/core/copy/tile.cuh"
#pragma GCC diagnostic pop
#include "state.h"

namespace {

namespace ours = interop::kernel;

template <class Phase>
void each_thread(Phase phase) {
    for (unsigned thread = 0; thread < ours::threads; ++thread) phase(thread);
}

Work::Touch extent(const char* first, const ours::Direct& job, int ours::Axis::*stride, int unit, bool write) {
    int64_t low = 0, high = unit;
    for (int i = 0; i < job.axes.count; ++i) {
        const ours::Axis& axis = job.axes.axis[i];
        (axis.*stride < 0 ? low : high) += int64_t(axis.length.value - 1) * (axis.*stride);
    }
    return {uintptr_t(first + low), size_t(high - low), write};
}

template <int unit>
Work direct_copy(const ours::Direct& job, unsigned blocks) {
    return {{extent(job.from, job, &ours::Axis::second, unit, false), extent(job.to, job, &ours::Axis::first, unit, true)}, [=] {
                for (unsigned block = 0; block < blocks; ++block)
                    each_thread([&](unsigned thread) { ours::copy_direct<unit>(job, block, thread); });
                return true;
            }};
}

template <int unit>
Work pattern_fill(const ours::Fill& job, unsigned blocks) {
    return {{extent(job.walk.to, job.walk, &ours::Axis::first, unit, true)}, [=] {
                for (unsigned block = 0; block < blocks; ++block)
                    each_thread([&](unsigned thread) { ours::fill<unit>(job, job.pattern, block, thread); });
                return true;
            }};
}

template <int unit>
Work tiled_copy(const ours::Tiled& job, unsigned blocks, unsigned shared_bytes) {
    if (shared_bytes > 48 << 10) sim::violate("too much shared memory", CUDA_ERROR_INVALID_VALUE);
    size_t written = job.piece_length * unit - job.last_piece_to;
    for (int i = 0; i < job.to_rows.count; ++i) written += size_t(job.to_rows.axis[i].length.value - 1) * job.to_rows.axis[i].first;
    for (int i = 0; i < job.grid_count; ++i) written += size_t(job.grid[i].last_start) * job.grid[i].to;
    return {{{uintptr_t(job.from + job.from_low), size_t(job.from_high - job.from_low), false}, {uintptr_t(job.to + job.to_start), written, true}}, [=] {
                // Whatever a block does not write first is wrong, and so is any write past its end.
                constexpr size_t guard = 1024;
                std::vector<ours::Bytes16> memory((shared_bytes + guard) / 16 + 1);
                char* shared = reinterpret_cast<char*>(memory.data());
                for (unsigned block = 0; block < blocks; ++block) {
                    std::memset(shared, 0xEE, shared_bytes + guard);
                    each_thread([&](unsigned thread) { ours::Tile<unit>::make_tables(job, shared, block, thread); });
                    each_thread([&](unsigned thread) { ours::Tile<unit>::load(job, shared, thread); });
                    each_thread([&](unsigned thread) { ours::Tile<unit>::store(job, shared, thread); });
                    if (std::string(shared + shared_bytes, guard) != std::string(guard, char(0xEE)))
                        sim::note_violation("a kernel wrote past its shared memory");
                }
                return true;
            }};
}

Work runs_copy(const ours::Runs& job, unsigned blocks) {
    Work work{{}, [=] {
                  for (unsigned block = 0; block < blocks; ++block)
                      each_thread([&](unsigned thread) { ours::copy_runs(job, block, thread); });
                  return true;
              }};
    for (const auto* run = job.run; run != job.run + job.count; ++run) {
        work.touches.push_back({uintptr_t(run->from), run->bytes, false});
        work.touches.push_back({uintptr_t(run->to), run->bytes, true});
    }
    return work;
}

template <int unit>
Work of_unit(const std::string& name, void* job, unsigned blocks, unsigned shared_bytes) {
    if constexpr (unit < 16) {
        if (std::stoi(name.substr(name.find('_') + 1)) != unit) return of_unit<2 * unit>(name, job, blocks, shared_bytes);
    }
    if (name[0] == 'd') return direct_copy<unit>(*static_cast<ours::Direct*>(job), blocks);
    if (name[0] == 'f') return pattern_fill<unit>(*static_cast<ours::Fill*>(job), blocks);
    return tiled_copy<unit>(*static_cast<ours::Tiled*>(job), blocks, shared_bytes);
}

}  // namespace

void sim::launch_ours(const std::string& name, void* job, unsigned blocks, unsigned shared_bytes, CUstream stream) {
    const Work work = name == "runs" ? runs_copy(*static_cast<ours::Runs*>(job), blocks) : of_unit<1>(name, job, blocks, shared_bytes);
    for (const Work::Touch& touch : work.touches) {
        const auto block = block_at(touch.address);
        const bool is_shared = block && (block->kind == Block::pinned || block->kind == Block::managed || block->kind == Block::registered);
        if (!block || (!is_shared && block->device != stream->context->device))
            violate("a kernel cannot reach this memory", CUDA_ERROR_ILLEGAL_ADDRESS);
    }
    count_call("kernel " + name);
    enqueue(stream, work);
}
