"""A race of each route between libraries, and its twin. support/racing.py runs them."""

import threading

import cupy
import jax.numpy as jnp
import numpy
import torch
import triton
import triton.language as tl
from numba import cuda as numba
from support import cuda, racing
from support.racing import GRID, N, hold, ones, other, program, side, stream

import interop


def cupy_ones():
    array = cupy.ones(N, "float32")
    cuda.sync()
    return array


@numba.jit
def numba_copy(target, source):
    target[numba.grid(1)] = source[numba.grid(1)]


@triton.jit
def triton_copy(target, source):
    index = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(target + index, tl.load(source + index))


# Early reuse after a hand-over.


@program
def cupy_to_torch_by_dlpack(fixed):
    a = cupy.ones(N, "float32")  # allocated
    with torch.cuda.stream(side):
        t = interop.wrap(a).to_torch() if fixed else torch.from_dlpack(a)  # handed over
        hold(side)
        total = t.sum()  # first
    del a, t
    cupy.full(N, 7, "float32")  # then: early reuse
    return total


@program
def cupy_to_torch_as_tensor(fixed):
    a = cupy_ones()
    with torch.cuda.stream(side):
        t = interop.wrap(a).to_torch() if fixed else torch.as_tensor(a)  # handed over
        hold(side)
        total = t.clone()  # first
    del a, t
    cupy.zeros(N, "float32")  # then: early reuse
    return total


@program
def torch_to_cupy_by_dlpack(fixed):
    t = torch.ones(N, device="cuda")  # allocated
    with stream:
        a = interop.wrap(t).to_cupy() if fixed else cupy.from_dlpack(t)  # handed over
        hold(stream)
        total = a * 1  # first
    del a, t
    torch.full((N,), 7.0, device="cuda")  # then: early reuse
    return total


@program
def torch_to_cupy_asarray(fixed):
    t = ones()
    with stream:
        a = interop.wrap(t).to_cupy() if fixed else cupy.asarray(t)  # handed over
        hold(stream)
        total = a.sum()  # first
    del a, t
    torch.zeros(N, device="cuda")  # then: early reuse
    return total


@program
def tensor_in_a_cupy_function(fixed):
    t = ones()
    with stream:
        hold(stream)
        total = cupy.multiply(interop.wrap(t).to_cupy() if fixed else t, 1)  # handed over, first
    del t
    torch.zeros(N, device="cuda")  # then: early reuse
    return total


@program
def tensor_in_cublas(fixed):
    t, weights = ones(), cupy.full((256, 256), 1 / 256, "float32")
    cuda.sync()
    with stream:
        a = interop.wrap(t).to_cupy() if fixed else cupy.from_dlpack(t)  # handed over
        hold(stream)
        total = a.reshape(256, 256) @ weights  # first
    del a, t
    torch.zeros(N, device="cuda")  # then: early reuse
    return total


@program
def tensor_in_a_numba_kernel(fixed):
    total = numba.device_array(N, "float32")
    t = torch.ones(N, device="cuda")  # allocated
    given = interop.wrap(t).to_numba(stream=lane) if fixed else t
    hold(lane)
    numba_copy[(*GRID, lane)](total, given)  # handed over, first
    del t, given
    torch.zeros(N, device="cuda")  # then: early reuse
    return total


@program
def cupy_as_cuda_array(fixed):
    total, a = numba.device_array(N, "float32"), cupy_ones()
    d = interop.wrap(a).to_numba(stream=lane) if fixed else numba.as_cuda_array(a)  # handed over
    hold(lane)
    numba_copy[(*GRID, lane)](total, d)  # first
    del a, d
    cupy.zeros(N, "float32")  # then: early reuse
    return total


@program
def cupy_in_a_triton_kernel(fixed):
    a = cupy.ones(N, "float32")  # allocated
    with torch.cuda.stream(side):
        total = torch.empty(N, device="cuda")
        t = interop.wrap(a).to_torch() if fixed else torch.from_dlpack(a)  # handed over
        hold(side)
        triton_copy[GRID[:1]](total, t)  # first
    del a, t
    cupy.zeros(N, "float32")  # then: early reuse
    return total


@program
def bare_capsule(fixed):
    t, export = ones(), torch.utils.dlpack.to_dlpack
    with stream:
        a = interop.wrap(t).to_cupy() if fixed else cupy.from_dlpack(export(t))  # handed over
        hold(stream)
        total = a * 1  # first
    del a, t
    torch.zeros(N, device="cuda")  # then: early reuse
    return total


@program
def record_stream_on_an_import(fixed):
    a = cupy_ones()
    t = interop.wrap(a).to_torch(stream=side) if fixed else torch.from_dlpack(a)  # handed over
    t.record_stream(side)
    with torch.cuda.stream(side):
        hold(side)
        total = t * 1  # first
    del a, t
    cupy.zeros(N, "float32")  # then: early reuse
    return total


@program
def jax_to_cupy(fixed):
    sevens = jnp.full(N, 7, "float32")
    x = (sevens - 6).block_until_ready()
    with stream:
        a = interop.wrap(x).to_cupy() if fixed else cupy.from_dlpack(x)  # handed over
        hold(stream)
        total = a * 1  # first
    del a, x
    (sevens - 0.5).block_until_ready()  # then: early reuse
    return total


@program
def cupy_in_a_graph(fixed):
    a, graph = cupy_ones(), torch.cuda.CUDAGraph()
    t = torch.from_dlpack(a)
    with cuda.torch_capture(graph):
        total = t * 1
    with torch.cuda.stream(side):
        hold(side)
        graph.replay()  # first
    if fixed:
        side.synchronize()
    del a, t
    cupy.zeros(N, "float32")  # then: early reuse
    cuda.sync()
    return total


# Early reuse inside one library.


@program
def torch_without_record_stream(fixed):
    t = torch.ones(N, device="cuda")  # allocated
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        hold(side)
        total = t * 1  # first
    if fixed:
        t.record_stream(side)
    del t
    torch.zeros(N, device="cuda")  # then: early reuse
    return total


@program
def cupy_on_two_streams(fixed):
    a = cupy_ones()
    with stream:
        hold(stream)
        total = a * 1  # first
    if fixed:
        cupy.cuda.Stream.null.wait_event(stream.record())
    del a
    cupy.zeros(N, "float32")  # then: early reuse
    return total


@program
def the_drivers_pool(fixed):
    with other, cupy.cuda.using_allocator(cupy.cuda.malloc_async):
        a = cupy.ones(N, "float32")  # allocated
    stream.wait_event(other.record())
    with stream:
        hold(stream)
        total = a * 1  # first
    if fixed:
        other.wait_event(stream.record())
    with other, cupy.cuda.using_allocator(cupy.cuda.malloc_async):
        del a  # then: early reuse
        cupy.zeros(N, "float32")
    return total


@program
def our_pool_on_a_stream_that_we_were_not_told_of(fixed):
    buffer = interop.empty(N, "float32")  # allocated
    buffer.fill(1)
    t = buffer.to_torch(stream=side if fixed else None)
    cuda.sync()
    with torch.cuda.stream(side):
        hold(side)
        total = t * 1  # first
    del t, buffer
    interop.zeros(N, "float32")  # then: early reuse
    return total


# A hand-over that does not wait for the producer.


@program
def stale_cupy_asarray(fixed):
    t = ones().zero_()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        hold(side)
        t.add_(1)  # first
        a = interop.wrap(t).to_cupy() if fixed else cupy.asarray(t)  # handed over
    return a * 1  # then: unordered access


@program
def stale_as_tensor(fixed):
    with stream:
        cupy.zeros(N, "float32")
        stream.synchronize()
        hold(stream)
        a = cupy.ones(N, "float32")  # allocated, first
        t = interop.wrap(a[:]).to_torch() if fixed else torch.as_tensor(a[:])  # handed over
    return t.sum()  # then: unordered access


@program
def stale_slice(fixed):
    with stream:
        cupy.zeros(2 * N, "float32")
        stream.synchronize()
        hold(stream)
        a = cupy.ones(2 * N, "float32")[N:]  # allocated, first
        t = interop.wrap(a).to_torch() if fixed else torch.as_tensor(a)  # handed over
    return t.sum()  # then: unordered access


@program
def stale_as_cuda_array(fixed):
    total, t = numba.device_array(N, "float32"), ones().zero_()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        hold(side)
        t.add_(1)  # first
        d = interop.wrap(t).to_numba() if fixed else numba.as_cuda_array(t)  # handed over
    numba_copy[GRID](total, d)  # then: unordered access
    cuda.sync()
    return total


@program
def stale_numba_array(fixed):
    source, d = numba.to_device(numpy.ones(N, "f4")), numba.to_device(numpy.zeros(N, "f4"), lane)
    cuda.sync()
    hold(lane)
    d.copy_to_device(source, stream=lane)  # first
    with torch.cuda.stream(side):
        t = interop.wrap(d).to_torch() if fixed else torch.as_tensor(d)  # handed over
        total = t.sum()  # then: unordered access
    cuda.sync()
    return total


@program
def stale_jnp_asarray(fixed):
    t = ones().zero_()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        hold(side)
        t.add_(1)  # first
        x = interop.wrap(t).to_jax() if fixed else jnp.asarray(t)  # handed over
    return (x * 2 - x).block_until_ready()  # then: unordered access


@program
def stale_after_a_round_trip(fixed):
    a = cupy.zeros(N, "float32")
    take = (lambda: interop.wrap(a).to_torch()) if fixed else None
    with torch.cuda.stream(side):
        writer = take() if fixed else torch.from_dlpack(a)
        hold(side)
        writer.fill_(1)  # first
    t = take() if fixed else torch.from_dlpack(a)  # handed over
    return t.sum()  # then: unordered access


# A missing wait inside one library.


@program
def prefetch_without_a_wait(fixed):
    batch, t = torch.ones(N).pin_memory(), ones().zero_()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        hold(side)
        t.copy_(batch, non_blocking=True)  # first
    if fixed:
        torch.cuda.current_stream().wait_stream(side)
    total = t.sum()  # then: unordered access
    cuda.sync()
    return total


@program
def overwritten_under_a_reader(fixed):
    t = ones()
    with torch.cuda.stream(side):
        hold(side)
        total = torch.cat([t[: N // 2], t[N // 2 :]])  # first
    if fixed:
        torch.cuda.current_stream().wait_stream(side)
    torch._foreach_mul_([t, t.clone()], 7)  # then: unordered access
    return total


@program
def triton_result_read_too_soon(fixed):
    source = ones()
    with torch.cuda.stream(side):
        torch.zeros(N, device="cuda")
        side.synchronize()
        t = torch.empty(N, device="cuda")  # allocated
        hold(side)
        triton_copy[GRID[:1]](t, source)  # first
    if fixed:
        torch.cuda.current_stream().wait_stream(side)
    return t.sum()  # then: unordered access


@program
def numba_download_on_another_stream(fixed):
    source, d = numba.to_device(numpy.ones(N, "f4")), numba.to_device(numpy.zeros(N, "f4"))
    cuda.sync()
    hold(lane)
    d.copy_to_device(source, stream=lane)  # first
    return d.copy_to_host(stream=lane if fixed else 0)  # then: unordered access


@program
def made_on_another_thread(fixed):
    made = []

    def make():
        with stream:
            cupy.zeros(N, "float32")
            stream.synchronize()
            hold(stream)
            made.append(cupy.ones(N, "float32"))  # allocated, first
            if fixed:
                stream.synchronize()

    thread = threading.Thread(target=make)
    thread.start()
    thread.join()
    return made[0] * 1  # then: unordered access


@program
def cupy_updated_under_a_reader(fixed):
    a = cupy_ones()
    with stream:
        hold(stream)
        total = a * 1  # first
    if fixed:
        cupy.cuda.Stream.null.wait_event(stream.record())
    a += 1  # then: unordered access
    cuda.sync()
    return total


@program
def running_mean_beside_a_batch_norm(fixed):
    mean, variance, batch = ones(), ones(), torch.zeros(2, N, device="cuda")
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        hold(side)
        total = mean * 1  # first
    if fixed:
        torch.cuda.current_stream().wait_stream(side)
    torch.nn.functional.batch_norm(batch, mean, variance, training=True)  # then: unordered access
    cuda.sync()
    return total


@program
def cupy_on_autograds_thread(fixed):
    totals = []

    def hook(_gradient):
        a = cupy.ones(N, "float32")  # allocated
        cuda.sync()
        with stream:
            hold(stream)
            totals.append(a * 1)  # first
        if fixed:
            stream.synchronize()
        del a
        cupy.zeros(N, "float32")  # then: early reuse

    weight = ones().requires_grad_()
    weight.register_hook(hook)
    weight.sum().backward()
    return totals[0]


# The host, and graphs.


@program
def read_before_the_download_is_over(fixed):
    t = ones()
    torch.zeros(N, pin_memory=True)  # so that the next pinned block is cached, and holds zeros
    with torch.cuda.stream(side):
        hold(side)
        h = t.to("cpu", non_blocking=True)  # first
    if fixed:
        side.synchronize()
    total = h.numpy().copy()  # then: host access
    cuda.sync()
    return total


@program
def refilled_under_its_upload(fixed):
    staging, t = torch.ones(N).pin_memory(), ones()
    with torch.cuda.stream(side):
        hold(side)
        t.copy_(staging, non_blocking=True)  # first
    if fixed:
        side.synchronize()
    staging.fill_(7)  # then: host access
    return t


@program
def a_graphs_input_is_freed(fixed):
    x, graph = ones(), torch.cuda.CUDAGraph()
    with cuda.torch_capture(graph):
        total = x * 1  # first
    if not fixed:
        del x
    sevens = torch.full((N,), 7.0, device="cuda")
    graph.replay()  # then: stale graph
    cuda.sync()
    del sevens
    return total


if __name__ == "__main__":
    raw = cuda.independent(cuda.RawStream, 1, side, stream)
    lane = numba.external_stream(raw.handle)
    racing.main()
    raw.destroy()
