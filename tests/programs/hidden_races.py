"""Races in graphs, in the host's reach, and behind calls that seem to wait, with their twins.

support/racing.py runs them.
"""

import ctypes

import cupy
import numpy
import torch
from numba import cuda as numba
from support import cuda, racing
from support.racing import N, hold, ones, program, side, stream


@program
def the_first_of_seven_rows_is_refilled(fixed):
    rows, totals = ones(7, N), ones(7)
    with torch.cuda.stream(side):
        for row in range(7):
            torch.sum(rows[row], 0, out=totals[row])  # first
    if fixed:
        rows.record_stream(side)
    del rows
    torch.empty(7, N, device="cuda")[0].fill_(7)  # then: early reuse
    cuda.sync()
    return totals[0]


@program
def a_read_just_after_to_device(fixed):
    uploaded = numba.to_device(numpy.ones(N, "f4"))  # first
    if fixed:
        numba.synchronize()
    with stream:
        total = cupy.asarray(uploaded) * 1  # then: unordered access
    cuda.sync()
    return total


@program
def c_reads_registered_memory_under_its_download(fixed):
    source, host, total = ones(N), numpy.zeros(N, "f4"), numpy.zeros(N, "f4")
    with numba.pinned(host):
        with torch.cuda.stream(side):
            torch.from_numpy(host).copy_(source, non_blocking=True)  # first
        if fixed:
            side.synchronize()
        ctypes.memmove(total.ctypes.data, host.ctypes.data, host.nbytes)  # then: host access
        cuda.sync()
    return total


@program
def numpy_reads_managed_memory_under_its_kernel(fixed):
    source, result = cupy.asarray(ones()), numba.managed_array(N, "f4")
    result[:] = 0
    on_gpu = cupy.asarray(result)
    with stream:
        hold(stream)
        cupy.multiply(source, 1, out=on_gpu)  # first
    if fixed:
        stream.synchronize()
    total = numpy.array(result)  # then: host access
    cuda.sync()
    return total


@program
def managed_memory_is_refilled_under_its_reader(fixed):
    source = numba.managed_array(N, "f4")
    source[:] = 1
    on_gpu = cupy.asarray(source)
    with stream:
        hold(stream)
        total = on_gpu * 1  # first
    assert source[0] == 1
    if fixed:
        stream.synchronize()
    source[:] = 7  # then: host access
    cuda.sync()
    return total


@program
def a_graphs_workspace_is_resized(fixed):
    workspace, graph = ones(N), torch.cuda.CUDAGraph()
    if fixed:
        workspace.resize_(4 * N)
    with cuda.torch_capture(graph):
        total = workspace[:N] * 1  # first
    workspace.resize_(4 * N)
    graph.replay()  # then: stale graph
    cuda.sync()
    return total


@program
def cupys_temporary_in_torchs_graph(fixed):
    x, total = cupy.ones((2, N), "float32")
    graph = torch.cuda.CUDAGraph()
    cupy.negative(cupy.negative(x), out=total)  # a capture may not load a kernel or grow the pool
    cuda.sync()
    with cupy.cuda.Stream.from_external(side):
        cupy.empty(N, "float32")
        with cuda.torch_capture(graph, stream=side):
            temporary = cupy.negative(x)  # first
            cupy.negative(temporary, out=total)
        if not fixed:
            del temporary
        sevens = cupy.full(N, 7, "float32")
    cuda.sync()
    graph.replay()  # then: stale graph
    cuda.sync()
    del sevens
    return total


@program
def two_captured_branches(fixed):
    x, graph = ones(N), torch.cuda.CUDAGraph()
    with cuda.torch_capture(graph):
        trunk = torch.cuda.current_stream()
        side.wait_stream(trunk)
        with torch.cuda.stream(side):
            total = x * 1  # first
        if fixed:
            trunk.wait_stream(side)
        x.fill_(7)  # then: unordered access
        trunk.wait_stream(side)
    graph.replay()
    cuda.sync()
    return total


if __name__ == "__main__":
    racing.main()
