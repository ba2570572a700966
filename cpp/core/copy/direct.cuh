// Copies and fills that go element by element.
#pragma once

#include "elements.cuh"

namespace interop {
namespace kernel {

template <int size, int batch, class Read>
KERNEL_FUNCTION void walk(const Direct& job, unsigned block, unsigned thread, Read read) {
    using Unit = typename UnitOf<size>::Type;
    const unsigned start = block * threads * batch + thread;
    unsigned index[batch];
    int to[batch], from[batch];
    Unit values[batch];
    // Past the end, a thread reads the first element and writes nothing.
#pragma unroll
    for (int j = 0; j < batch; ++j)
        index[j] = start + j * threads < job.elements ? start + j * threads : 0;
    locate<batch>(job.axes, index, to, from);
#pragma unroll
    for (int j = 0; j < batch; ++j) values[j] = read(from[j]);
#pragma unroll
    for (int j = 0; j < batch; ++j) {
        if (start + j * threads < job.elements) at<Unit>(job.to, to[j]) = values[j];
    }
}

template <int size>
KERNEL_FUNCTION void copy_direct(const Direct& job, unsigned block, unsigned thread) {
    walk<size, direct_batch(size)>(job, block, thread, [&](int offset) {
        return at<typename UnitOf<size>::Type>(job.from, offset);
    });
}

KERNEL_FUNCTION void copy_runs(const Runs& job, unsigned block, unsigned thread) {
    int low = 0;
    for (int high = job.count; high - low > 1;) {
        const int middle = (low + high) / 2;
        (job.run[middle].first_block <= block ? low : high) = middle;
    }
    const Runs::Run run = job.run[low];
    const unsigned start = (block - run.first_block) * run_block_bytes + thread * 16;
    const unsigned whole = run.bytes & ~15u;
    Bytes16 values[run_batch];
#pragma unroll
    for (int j = 0; j < run_batch; ++j) {
        const unsigned offset = start + j * threads * 16;
        if (offset < whole) values[j] = at<Bytes16>(run.from, offset);
    }
#pragma unroll
    for (int j = 0; j < run_batch; ++j) {
        const unsigned offset = start + j * threads * 16;
        if (offset < whole) at<Bytes16>(run.to, offset) = values[j];
    }
    if (block == run.first_block && whole + thread < run.bytes)
        run.to[whole + thread] = run.from[whole + thread];
}

// `pattern` is a copy of the job's.
template <int size>
KERNEL_FUNCTION void fill(const Fill& job, const char* pattern, unsigned block, unsigned thread) {
    walk<size, fill_batch(size)>(job.walk, block, thread, [&](int offset) {
        return at<typename UnitOf<size>::Type>(pattern, offset);
    });
}

}  // namespace kernel
}  // namespace interop
