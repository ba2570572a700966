// The copy and fill kernels. After a change here or in its headers, run tests/support/ptx.py, which
// writes kernels.ptx.
//
// Each phase is a plain function of the block and thread, so the simulated driver runs the same
// headers on the host.
#include "direct.cuh"
#include "tile.cuh"

using namespace interop::kernel;

#define KERNELS(size)                                                                       \
    extern "C" __global__ void __launch_bounds__(threads) direct_##size(const Direct job) { \
        copy_direct<size>(job, blockIdx.x, threadIdx.x);                                    \
    }                                                                                       \
    extern "C" __global__ void __launch_bounds__(threads) fill_##size(const Fill job) {     \
        __shared__ Bytes16 pattern[max_pattern / 16];                                       \
        if (threadIdx.x < max_pattern / 16)                                                 \
            pattern[threadIdx.x] = at<Bytes16>(job.pattern, 16 * threadIdx.x);              \
        __syncthreads();                                                                    \
        fill<size>(job, reinterpret_cast<char*>(pattern), blockIdx.x, threadIdx.x);         \
    }                                                                                       \
    extern "C" __global__ void __launch_bounds__(threads, Tile<size>::blocks)               \
        tiled_##size(const Tiled job) {                                                     \
        extern __shared__ Bytes16 memory[];                                                 \
        char* shared = reinterpret_cast<char*>(memory);                                     \
        Tile<size>::make_tables(job, shared, blockIdx.x, threadIdx.x);                      \
        __syncthreads();                                                                    \
        Tile<size>::load(job, shared, threadIdx.x);                                         \
        __syncthreads();                                                                    \
        Tile<size>::store(job, shared, threadIdx.x);                                        \
    }

KERNELS(1)
KERNELS(2)
KERNELS(4)
KERNELS(8)
KERNELS(16)

extern "C" __global__ void __launch_bounds__(threads) runs(const Runs job) {
    copy_runs(job, blockIdx.x, threadIdx.x);
}
