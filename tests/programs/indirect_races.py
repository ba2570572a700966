"""Races in which a library does the access, or owns the memory, on the program's behalf.

Each has its twin. support/racing.py runs them.
"""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import cuda.core as core
import cupy
import cupyx
import numpy
import torch
from numba import cuda as numba
from support import cuda, racing
from support.racing import GRID, N, hold, ones, other, program, side, stream

import interop

main, on = torch.cuda.default_stream(), torch.cuda.stream


@numba.jit
def numba_fill(target, value):
    target[numba.grid(1)] = value


@torch.compile
def compiled_copy(source):
    return source.abs()


def settled(array):
    cuda.sync()
    return array


# Stale graphs.


@program
def a_graph_uploads_from_a_dropped_pinned_tensor(fixed):
    total, staging, graph = ones(), torch.ones(N).pin_memory(), torch.cuda.CUDAGraph()
    with cuda.torch_capture(graph):
        total.copy_(staging, non_blocking=True)  # first
    if not fixed:
        del staging
    cuda.sync()
    sevens = [torch.full((N,), 7.0).pin_memory() for _ in range(8)]
    graph.replay()  # then: stale graph
    return settled((total, sevens))[0]


@program
def a_graph_uploads_from_a_dropped_pinned_array(fixed):
    total, staging = settled(cupy.zeros(N, "float32")), cupyx.empty_pinned(N, "float32")
    staging[:] = 1
    with cuda.Graph(stream) as graph:
        cuda.driver.cuMemcpyAsync(total.data.ptr, staging.ctypes.data, 4 * N, stream.ptr)  # first
    if not fixed:
        del staging
    sevens = [cupyx.empty_pinned(N, "float32") for _ in range(8)]
    for each in sevens:
        each[:] = 7
    cuda.driver.cuGraphLaunch(graph._executable, stream.ptr)  # then: stale graph
    return settled(total)


@program
def a_graph_writes_a_cleared_cublas_workspace(fixed):
    rows, graph = ones(16, 1 << 20), torch.cuda.CUDAGraph()
    with on(side):
        rows @ rows.T  # long and thin, so cuBLAS sums parts of it in its workspace
        with cuda.torch_capture(graph, stream=side):
            rows @ rows.T  # first
        if not fixed:
            torch._C._cuda_clearCublasWorkspaces()
        bystander = torch.ones(1 << 23, device="cuda")
        graph.replay()  # then: stale graph
        return settled((bystander == 1).all().float().expand(N))


@program
def a_table_is_made_in_a_capture_and_filled_after_it(fixed):
    x, early, graph = ones(), ones(), torch.cuda.CUDAGraph()
    with cuda.torch_capture(graph):
        x * 7  # first
        table = early if fixed else torch.empty(N, device="cuda")
        total = table * 1
    table.fill_(1)
    graph.replay()  # then: stale graph
    return settled(total)


# Kernels that do not say what they touch.


@program
def two_ffts_share_a_plan(fixed):
    pulse = cupy.zeros(1_000_003, "complex64")  # a prime, so the plan needs a work area
    pulse[0] = 1
    silence = settled(cupy.zeros_like(pulse))
    with stream:
        hold(stream)
        spectrum = cupy.fft.fft(pulse)  # first
    if fixed:
        other.wait_event(stream.record())
    with other:
        silence = cupy.fft.fft(silence)  # then: unordered access
    return settled(settled(spectrum).real[:N].round())


@program
def cupy_sums_under_a_numba_kernel(fixed):
    array = settled(cupy.zeros(N, "float32"))
    view = settled(numba.as_cuda_array(array))
    hold(stream)
    numba_fill[(*GRID, numba.external_stream(stream.ptr))](view, 1)  # first
    if fixed:
        stream.synchronize()
    return settled(array.sum())  # then: unordered access


@program
def the_host_reads_a_managed_pool_under_its_kernel(fixed):
    source, block = cupy.asarray(ones()), managed_pool.allocate(4 * N, stream=core_stream)
    cuda.sync()
    address = int(block.handle)
    ctypes.memset(address, 0, 4 * N)
    memory = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, 4 * N, block, 0), 0)
    with stream:
        hold(stream)
        cupy.multiply(source, 1, out=cupy.ndarray(N, "float32", memory))  # first
    if fixed:
        stream.synchronize()
    return settled(numpy.frombuffer(ctypes.string_at(address, 4 * N), "f4"))  # then: host access


# Work that runs on none of the program's lines.


@program
def a_backward_pass_is_given_an_unfinished_gradient(fixed):
    weight, gradient = ones().requires_grad_(), settled(ones().zero_())
    y = weight * ones()
    with on(side):
        hold(side)
        gradient.add_(1)  # first
    if fixed:
        main.wait_stream(side)
    y.backward(gradient)  # then: unordered access
    return settled(weight.grad)


@program
def a_saved_tensor_is_unpacked_on_a_side_stream(fixed):
    weight, x, gradient = ones().requires_grad_(), ones(), ones()
    landing = settled(ones().zero_())

    def unpack(saved):
        with on(side):
            hold(side)
            landing.copy_(saved)  # first
        if fixed:
            main.wait_stream(side)
        return landing

    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved, unpack):
        y = weight * x
    y.backward(gradient)  # then: unordered access
    return settled(weight.grad)


@program
def a_compiled_function_reads_too_soon(fixed):
    x = settled(ones().zero_())
    with on(side):
        hold(side)
        x.add_(1)  # first
    if fixed:
        main.wait_stream(side)
    return settled(compiled_copy(x))  # then: unordered access


@program
def a_worker_reads_too_soon(fixed):
    x = settled(ones().zero_())
    with on(side):
        hold(side)
        x.add_(1)  # first
    if fixed:
        side.synchronize()
    task = workers.submit(torch.abs, x)  # then: unordered access
    torch.empty(N, device="cuda")
    return settled(task.result())


# Races for which the first advice that comes to mind does not work.


@program
def a_new_tensor_is_first_written_on_a_side_stream(fixed):
    x = ones()
    hold(main)
    total = x * 1  # first
    del x
    following = torch.empty(N, device="cuda")
    if fixed:
        side.wait_stream(main)
    with on(side):
        following.fill_(7)  # then: early reuse
    return settled(total)


@program
def a_consumers_thread_takes_the_array(fixed):
    array = settled(cupy.zeros(N, "float32"))

    def produce():
        with stream:
            hold(stream)
            array.fill(1)  # first
            return interop.wrap(array) if fixed else None

    made = workers.submit(produce).result()
    tensor = made.to_torch() if fixed else torch.from_dlpack(array)  # handed over
    return settled(tensor.sum())  # then: unordered access


# JAX comes last, since it polls its streams from then on.


@program
def torch_reads_a_jax_capsule_on_another_stream(fixed):
    import jax.numpy as jnp

    busy, plain = jnp.ones((8192, 8192)), jnp.ones(N)
    for _ in range(40):
        busy = busy @ busy * 0
    result = plain + busy[0, 0]  # first
    with on(side):
        tensor = torch.from_dlpack(result)
    with on(side if fixed else main):
        return settled(tensor * 1)  # then: unordered access


if __name__ == "__main__":
    core.Device().set_current()
    managed_pool = core.ManagedMemoryResource()
    core_stream = core.Device().create_stream()
    workers = ThreadPoolExecutor(1, initializer=cuda.prepare)
    racing.main()
