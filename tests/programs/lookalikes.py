"""Correct programs that look like races: lookalikes.py NAME"""

import sys

import cupy
import torch
import triton
import triton.language as tl
from numba import cuda as numba
from races import numba_copy, triton_copy
from support import cuda
from support.cuda import call, independent
from support.racing import GRID, N

raw_fill = cupy.RawKernel(
    """extern "C" __global__ void fill(float* a, int offset) {
        a[offset + blockIdx.x * blockDim.x + threadIdx.x] = 1;
    }""",
    "fill",
)


@triton.jit
def triton_fill(a, offset):
    tl.store(a + offset + tl.program_id(0) * 256 + tl.arange(0, 256), 1.0)


def a_kernel_for_each_chunk():
    array, tensor = cupy.zeros(4 * N, "float32"), torch.zeros(4 * N, device="cuda")
    cuda.sync()
    for offset in range(0, 4 * N, N):
        stream = torch.cuda.Stream()
        with torch.cuda.stream(stream), cupy.cuda.Stream.from_external(stream):
            raw_fill(GRID[:1], GRID[1:], (array, cupy.int32(offset)))
            triton_fill[GRID[:1]](tensor, offset)
    cuda.sync()
    assert array.all() and tensor.all()


def readers_on_many_streams():
    source = torch.ones(N, device="cuda")
    copies = [torch.zeros(N, device="cuda") for _ in range(6)]
    in_cupy = [cupy.asarray(each) for each in (source, *copies[:2])]
    in_numba = [numba.as_cuda_array(each) for each in (source, *copies[2:4])]
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in "ab"]
    cuda.sync()
    for turn, stream in enumerate(streams):
        with stream:
            cupy.multiply(in_cupy[0], 1, out=in_cupy[1 + turn])
        lane = numba.external_stream(torch.cuda.Stream().cuda_stream)
        numba_copy[(*GRID, lane)](in_numba[1 + turn], in_numba[0])
        with torch.cuda.stream(torch.cuda.Stream()):
            triton_copy[GRID[:1]](copies[4 + turn], source)
    cuda.sync()
    assert all(each.all() for each in copies)


def the_drivers_other_waits():
    written, flag = torch.zeros(3, N, dtype=torch.uint8, device="cuda"), cuda.pinned().take(8)
    word = torch.zeros(1, dtype=torch.int32, device="cuda")
    read = torch.zeros_like(written)
    first = independent(cuda.RawStream, 1)
    second = independent(cuda.RawStream, 1, first)
    torch.cuda.synchronize()

    def write(row, stream):
        call("cuMemsetD8Async", written[row].data_ptr(), 1, N, stream)

    def copy(row):
        call("cuMemcpyAsync", read[row].data_ptr(), written[row].data_ptr(), N, second.handle)

    call("cuStreamWaitValue32", second.handle, word.data_ptr(), 1, 0), copy(0)
    write(0, first.handle), call("cuStreamWriteValue32", first.handle, word.data_ptr(), 1, 0)

    write(1, 1), call("cuMemsetD8", flag.ctypes.data, 0, 8), copy(1)

    call("cuCtxSetCurrent", cuda.green_context())
    green = cuda.RawStream()
    write(2, green.handle)
    call("cuCtxSetCurrent", cuda.primary())
    torch.cuda.synchronize(), copy(2)

    torch.cuda.synchronize()
    assert read.all()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
