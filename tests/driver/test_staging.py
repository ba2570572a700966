"""Large transfers between ordinary host memory and a GPU, which go through pinned chunks."""

import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import cuda, process, sim
from support.cuda import Graph, Latch

import interop

MIB = 1 << 20
SHAPE = (1031, 1021, 3)  # 12 MiB of int32, which no piece divides
CUTS = {
    "contiguous": lambda a: a[: SHAPE[0], : SHAPE[1]].copy(),
    "rows": lambda a: a[: SHAPE[0], : SHAPE[1]],
    "flipped rows": lambda a: a[: SHAPE[0], : SHAPE[1]][::-1],
    "stepped": lambda a: a[: SHAPE[0], : 2 * SHAPE[1] : 2],
    "stepped and flipped": lambda a: a[: SHAPE[0], : 2 * SHAPE[1] : 2, ::-1],
    "stepped and transposed": lambda a: a[: 2 * SHAPE[1] : 2, : SHAPE[0]].transpose(1, 0, 2),
}
has_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")


def numbers(*shape):
    return np.arange(np.prod(shape), dtype=np.int32).reshape(shape)


def on_gpu(array, stream=None):
    buffer = interop.empty(array.shape, array.dtype, stream=stream)
    buffer.copy_from(array)
    return buffer


def by_driver(buffer):
    """The bytes of a contiguous Buffer, with none of our code on their way."""
    seen = np.empty(buffer.shape, buffer.dtype)
    cuda.sync()
    cuda.call("cuMemcpyDtoHAsync", seen.ctypes.data, buffer.handle, seen.nbytes, 0)
    cuda.sync()
    return seen


def gapped(*shape):
    """A target that is staged on any number of cores."""
    return np.zeros((*shape, 2), np.int32)[..., 0]


@pytest.mark.parametrize("threads", [1, "auto"])
@pytest.mark.parametrize("gpu_side", ["whole", "cropped", "transposed"])
@pytest.mark.parametrize("cut", CUTS)
def test_any_layout_goes_up_and_down(cut, gpu_side, threads):
    interop.configure(max_copy_threads=threads)
    shape, part = {
        "whole": (SHAPE, lambda a: a),
        "cropped": ((1031, 1030, 3), lambda a: a[:, 4:-5]),
        "transposed": ((1021, 1031, 3), lambda a: a.transpose(1, 0, 2)),
    }[gpu_side]
    source, expected = CUTS[cut](numbers(2100, 2100, 3)), np.zeros(shape, np.int32)
    whole = interop.zeros(shape, "int32")
    part(whole).copy_from(source)
    part(expected)[...] = source
    assert np.array_equal(by_driver(whole), expected)

    around = np.zeros((2100, 2100, 3), np.int32)
    part(whole).copy_to(target := CUTS[cut](around))
    assert np.array_equal(target, source)
    assert np.count_nonzero(around) in (0, np.count_nonzero(source))


@settings(max_examples=12, deadline=None)
@given(
    width=st.sampled_from([1, 3, 130, 70_001, 3_000_001]),
    middle=st.integers(1, 3),
    steps=st.tuples(*[st.sampled_from([1, 2, -1])] * 3),
    dtype=st.sampled_from(["uint8", "int16", "complex128"]),
)
def test_pieces_may_end_anywhere_in_a_row(width, middle, steps, dtype):
    width = max(1, width // np.dtype(dtype).itemsize)
    shape = (9 * MIB // (width * middle * np.dtype(dtype).itemsize) + 1, middle, width)
    index = tuple(slice(None, None, step) for step in steps)
    larger = [length * abs(step) for length, step in zip(shape, steps, strict=True)]
    source = (numbers(*larger) % 251).astype(dtype)[index]
    buffer = on_gpu(source)
    assert np.array_equal(by_driver(buffer), source)
    buffer.copy_to(target := np.zeros(larger, dtype)[index])
    assert np.array_equal(target, source)


def test_broadcasts_and_mapped_files(tmp_path):
    row = numbers(4096)
    assert (by_driver(on_gpu(np.broadcast_to(row, (1024, 4096)))) == row).all()
    on_gpu(row).view(shape=(1024, 4096), strides=(0, 4)).copy_to(target := gapped(1024, 4096))
    assert (target == row).all()

    numbers(10 * MIB).tofile(tmp_path / "in")
    buffer = on_gpu(np.memmap(tmp_path / "in", np.int32, "r"))
    buffer.copy_to(np.memmap(tmp_path / "out", np.int32, "w+", shape=10 * MIB))
    assert (tmp_path / "out").read_bytes() == (tmp_path / "in").read_bytes()


@has_cores
@pytest.mark.sim
@pytest.mark.parametrize(
    "upload",
    [
        on_gpu,
        lambda a: interop.wrap(a).copy(mr=interop.DeviceMemoryResource()),
        lambda a: interop.convert(a, "interop", device="cuda"),
        lambda a: pickle.loads(pickle.dumps(interop.zeros(a.shape, a.dtype))),
    ],
)
def test_every_upload_is_staged(upload):
    before = sim.count("cuMemcpyAsync")
    upload(numbers(4 * MIB))
    assert sim.count("cuMemcpyAsync") - before >= 16


@pytest.mark.sim
def test_the_driver_keeps_what_it_does_as_well():
    def copies(array):
        before = sim.count("cuMemcpy")
        on_gpu(array)
        return sim.count("cuMemcpy") - before

    assert copies(numbers(MIB)) == 1
    pinned = interop.empty(4 * MIB, "int32", mr=interop.PinnedMemoryResource())
    assert copies(pinned.to_numpy()) == 1
    interop.configure(max_copy_threads=1)
    assert copies(numbers(4 * MIB)) == 1
    assert copies(gapped(4 * MIB)) == 16


def test_an_upload_waits_its_turn_and_its_source_is_free_at_once():
    stream, source = interop.Stream(), gapped(4 * MIB)
    buffer = interop.zeros(4 * MIB, "int32", stream=stream)
    source[...] = 7
    with Latch(stream):
        earlier = cuda.read(stream, buffer.handle)
        buffer.copy_from(source)
        source[...] = 9
    assert (by_driver(buffer) == 7).all() and not earlier.any()


@pytest.mark.control
def test_control_a_chunk_that_is_refilled_too_soon_loses_its_values():
    stream, chunk = interop.Stream(), cuda.pinned().take(cuda.SIZE)
    buffer = interop.zeros(cuda.SIZE, "uint8", stream=stream)
    with Latch(stream):
        chunk[:] = 7
        cuda.call("cuMemcpyAsync", buffer.handle, chunk.ctypes.data, cuda.SIZE, stream.handle)
        chunk[:] = 9
    assert (by_driver(buffer) == 9).all()


@pytest.mark.parametrize("is_upload", [True, False])
def test_a_transfer_behind_held_work_waits_for_its_chunks_without_the_gil(is_upload):
    stream, values = interop.Stream(), numbers(12 * MIB)
    buffer, host = interop.zeros(values.shape, "int32", stream=stream), gapped(12 * MIB)
    with ThreadPoolExecutor(1) as other, Latch(stream):
        if is_upload:
            host[...] = values
            transfer = other.submit(buffer.copy_from, host)
        else:
            cuda.write(stream, buffer.handle, 1)
            transfer = other.submit(buffer.copy_to, host)
        with pytest.raises(TimeoutError):
            transfer.result(0.5)
    transfer.result()
    expected = values if is_upload else np.where(values < cuda.SIZE // 4, 0x01010101, 0)
    assert np.array_equal(by_driver(buffer), expected) and np.array_equal(host, expected)


def test_chunks_that_a_held_stream_has_keep_no_other_waiting():
    held, free = cuda.independent_streams()
    stuck = [interop.empty(4 * MIB, "int32", stream=held) for _ in range(2)]
    passing, source, back = (
        interop.empty(4 * MIB, "int32", stream=free),
        *map(gapped, [4 * MIB] * 2),
    )
    with Latch(held):
        source[...] = 1
        stuck[0].copy_from(source)
        source[...] = 2
        passing.copy_from(source)
        passing.copy_to(back)
    assert (back == 2).all() and (by_driver(stuck[0]) == 1).all()


def test_more_transfers_at_once_than_there_are_chunks_for():
    start = threading.Barrier(5)

    def round_trip(seed):
        values = numbers(5 * MIB) + seed
        start.wait()
        on_gpu(values, interop.Stream()).copy_to(back := gapped(5 * MIB))
        return np.array_equal(back, values)

    with ThreadPoolExecutor(5) as pool:
        assert all(pool.map(round_trip, range(5)))


def test_a_capture_is_left_to_the_driver_and_one_beside_it_survives():
    captured, other, source = interop.Stream(), interop.Stream(), numbers(4 * MIB)
    inside, beside = (interop.zeros(4 * MIB, "int32", stream=each) for each in (captured, other))
    cuda.sync()
    with Graph(captured) as graph:
        inside.copy_from(source)
        beside.copy_from(source[::-1])
    on_gpu(gapped(4 * MIB))  # which would refill chunks that the graph read
    graph.replay()
    assert np.array_equal(by_driver(inside), source)
    assert np.array_equal(by_driver(beside), source[::-1])
    graph.destroy()


@pytest.mark.sim
@pytest.mark.parametrize("call", ["cuMemcpyAsync", "cuEventRecord", "cuEventQuery"])
@pytest.mark.parametrize("is_upload", [True, False])
def test_a_failure_on_the_way_is_raised_and_harms_no_later_transfer(call, is_upload):
    values, host = numbers(12 * MIB), gapped(12 * MIB)
    buffer = on_gpu(values)
    with sim.failing(call, 5), pytest.raises(interop.CUDAError):
        buffer.copy_from(host) if is_upload else buffer.copy_to(host)
    buffer.copy_from(values)
    buffer.copy_to(host)
    assert np.array_equal(host, values)


@pytest.mark.parametrize("bad", [0, -1, 1.5, "all"])
def test_a_bad_limit_is_refused(bad):
    with pytest.raises((TypeError, ValueError), match="max_copy_threads"):
        interop.configure(max_copy_threads=bad)


PROGRAM = """
import os, pathlib, time, numpy as np, interop
from support import cuda, sim

values = np.arange(8 << 20, dtype="int32")

def round_trip():
    buffer, back = interop.empty(values.shape, "int32"), np.zeros((values.size, 2), "int32")[:, 0]
    buffer.copy_from(values)
    buffer.copy_to(back)
    assert np.array_equal(back, values)

def thread_pool():
    tasks = pathlib.Path("/proc/self/task").iterdir()
    return [task for task in tasks if (task / "comm").read_text() == "interop.copy\\n"]
"""


@pytest.mark.children
@has_cores
def test_threads_follow_the_cores_and_the_limit_and_sleep():
    program = """
cores = os.sched_getaffinity(0)
os.sched_setaffinity(0, [min(cores)])
round_trip()
os.sched_setaffinity(0, cores)
interop.configure(max_copy_threads=1)
round_trip()
assert not thread_pool()
interop.configure(max_copy_threads="auto")
round_trip()
assert len(thread_pool()) == min(len(cores), 12) - 1
deadline = time.monotonic() + 10
while any((task / "stat").read_text().split()[2] != "S" for task in thread_pool()):
    assert time.monotonic() < deadline
"""
    process.run(PROGRAM + program)


@pytest.mark.children
@has_cores
def test_a_fork_during_a_transfer_harms_neither_side():
    program = """
import threading, warnings
warnings.simplefilter("ignore")
round_trip()
buffer = interop.empty(values.shape, "int32")
mover = threading.Thread(target=lambda: [round_trip() for _ in range(4)])
mover.start()
for _ in range(8):
    if not os.fork():
        interop.configure(max_copy_threads=2)
        assert np.array_equal(interop.wrap(values).copy().to_numpy(), values)
        try:
            buffer.copy_from(values)
        except interop.CUDAError:
            os._exit(0)
        os._exit(1)
    assert os.wait()[1] == 0
mover.join()
round_trip()
"""
    process.run(PROGRAM + program)


@pytest.mark.children
@pytest.mark.sim
def test_pinned_memory_is_bounded_and_the_driver_serves_without_any():
    program = """
sim.load()
cuda.prepare()
before = sim.count("cuMemHostAlloc")
gapped = np.arange(8 << 20, dtype="int32")[::2]
buffers = [interop.empty(gapped.shape, "int32", stream=interop.Stream()) for _ in range(5)]
with sim.failing("cuMemHostAlloc", code=2) as struck:
    buffers[0].copy_from(gapped)
assert struck and np.array_equal(np.array(buffers[0]), gapped)
latches = [cuda.Latch(buffer.deallocation_stream) for buffer in buffers]
for buffer in buffers:
    buffer.copy_from(gapped)
for latch in latches:
    assert not latch.timed_out
    latch.open()
assert all(np.array_equal(np.array(buffer), gapped) for buffer in buffers)
assert sim.count("cuMemHostAlloc") - before == 1 + 2
"""
    process.run(PROGRAM + program)


@pytest.mark.children
def test_the_first_transfer_does_not_wait_for_another_streams_kernel():
    program = """
cuda.prepare()
held, free = cuda.independent_streams()
buffer, back = interop.zeros(4 << 20, "int32", stream=free), np.ones((4 << 20, 2), "int32")[:, 0]
with cuda.Latch(held):
    buffer.copy_to(back)
assert not back.any()
"""
    process.run(PROGRAM + program)


@pytest.mark.children
def test_chunks_end_with_their_context():
    program = """
cuda.call("cuInit", 0)
for _ in range(3):
    context = cuda.new_context()
    with cuda.inside(context):
        round_trip()
        interop.drain()
    cuda.call("cuCtxDestroy", context)
round_trip()
"""
    process.run(PROGRAM + program)
