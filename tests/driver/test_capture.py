"""Promise 6 inside graph captures."""

import contextlib
import threading

import numpy as np
import pytest
from cuda.bindings import driver
from support import cuda, sim
from support.cuda import SIZE, Graph, Latch, RawStream
from support.resources import Cai, Recording
from support.threads import eventually, on_new_thread

import interop

LARGE = 33 << 20  # past the cache, so the driver allocates and frees it
threads = pytest.mark.parametrize(
    "run", [lambda work: work(), on_new_thread], ids=["own", "loader"]
)


def device():
    return interop.TrackingResource(interop.DeviceMemoryResource())


def replayed(graph, seen):
    seen[:] = 0
    graph.replay()
    cuda.sync()
    return seen


@pytest.mark.control
def test_control_a_fence_invalidates_a_capture():
    stream, event = RawStream(), cuda.call("cuEventCreate", 2)
    with (
        sim.expecting("invalidated"),
        pytest.raises(AssertionError, match="survive"),
        Graph(stream),
    ):
        driver.cuCtxRecordEvent(cuda.primary(), event)
    cuda.call("cuEventDestroy", event)


@threads
@pytest.mark.parametrize("role", ["recorded", "user", "fenced", "bystander", "python", "pinned"])
def test_a_release_during_a_capture(run, role):
    capturing, other = interop.Stream(), interop.Stream()
    upstream = (
        interop.PinnedMemoryResource() if role == "pinned" else interop.DeviceMemoryResource()
    )
    mr = interop.TrackingResource(Recording(upstream) if role == "python" else upstream)
    buffer = mr.allocate(LARGE, stream=capturing if role == "recorded" else other)
    buffer.record_stream({"user": capturing, "fenced": RawStream()}.get(role) or interop.Stream())
    seen = cuda.pinned().take(SIZE)

    def release():
        buffer.close()
        interop.empty(LARGE, "uint8", stream=other).close()
        interop.drain()
        mr.trim()

    with Graph(capturing) as graph:
        run(release)
        cuda.write(capturing, seen.ctypes.data, 5)
        assert mr.live_bytes == (0 if role in ("bystander", "pinned") else LARGE)
    assert (replayed(graph, seen) == 5).all()
    interop.drain()
    assert mr.live_bytes == 0
    graph.destroy()


@threads
def test_a_capture_on_an_unknown_blocking_stream_is_seen(run):
    mr, capturing = device(), RawStream(blocking=True)
    buffers = [mr.allocate(LARGE), mr.allocate(LARGE, stream=RawStream())]
    with Graph(capturing) as graph:
        run(lambda: [buffer.close() for buffer in buffers])
        run(lambda: interop.empty(LARGE, "uint8").__dlpack__(stream=1))
        assert mr.live_bytes == 2 * LARGE
    graph.destroy()


@threads
def test_a_deleter_never_fences(run):
    mr, unseen = device(), RawStream()
    buffers = [mr.allocate(SIZE, stream=RawStream())]
    with Graph(unseen) as graph:
        run(buffers.clear)
    interop.drain()
    assert mr.live_bytes == 0
    graph.destroy()


@threads
def test_defer_cleanup_protects_an_unseen_capture(run):
    mr, unseen, other = device(), RawStream(), interop.Stream()
    held, late = (mr.allocate(SIZE, stream=RawStream()) for _ in range(2))
    del held
    with interop.defer_cleanup(), Graph(unseen) as graph:
        run(late.close)
        run(lambda: interop.empty(LARGE, "uint8", stream=other).close())
        assert mr.live_bytes == 2 * SIZE
    interop.drain()
    assert mr.live_bytes == 0
    graph.destroy()


@pytest.mark.parametrize("how", ["helper", "call", "drain"])
@pytest.mark.parametrize("stream", [RawStream, lambda: 2], ids=["unknown", "per-thread"])
def test_a_capture_that_nobody_announces_survives_a_fence(stream, how):
    mr, unseen = device(), stream()
    buffer = mr.allocate(SIZE, stream=RawStream())
    with Graph(unseen) as graph:
        buffer.close()
        step = {"helper": lambda: None, "call": lambda: interop.wrap(b"x"), "drain": interop.drain}
        assert not eventually(lambda: not mr.live_bytes, step[how], seconds=0.1)
    assert eventually(lambda: not mr.live_bytes)
    graph.destroy()


@pytest.mark.parametrize("end", ["invalidated", "destroyed", "refused"])
def test_fences_go_on_after_a_capture_that_ends_badly(end):
    stream, mr = RawStream(), device()
    with sim.expecting("invalidated") if end != "refused" else contextlib.nullcontext():
        if end == "refused":
            assert driver.cuStreamEndCapture(stream.handle)[0]
        else:
            cuda.call("cuStreamBeginCapture", stream.handle, cuda.driver_capture_mode())
            assert driver.cuStreamQuery(stream.handle)[0]
            if sim.library or end == "invalidated":  # the simulation keeps a dead stream's capture
                assert driver.cuStreamEndCapture(stream.handle)[0]
            stream.destroy()
    mr.allocate(SIZE, stream=RawStream()).close()
    assert eventually(lambda: not mr.live_bytes)


@pytest.mark.sim
@pytest.mark.control
def test_control_an_unseen_capture_is_lost_with_a_warning():
    buffer, unseen = interop.empty(SIZE, "uint8", stream=RawStream()), RawStream()
    with (
        sim.hidden_captures(),
        sim.expecting("invalidated"),
        pytest.warns(interop.CleanupWarning, match="defer_cleanup"),
        pytest.raises(AssertionError, match="survive"),
        Graph(unseen),
    ):
        buffer.close()
        interop.drain()


@pytest.mark.parametrize("kind", [interop.Stream, RawStream])
@pytest.mark.parametrize("how", ["allocated", "use", "dlpack", "record_stream", "wrap"])
def test_memory_in_a_capture_outlives_the_graph(kind, how):
    mr, capturing, producer = device(), kind(), interop.Stream()
    buffer = None if how == "allocated" else mr.allocate(SIZE, stream=producer)
    cuda.sync()
    with interop.defer_cleanup(), Graph(capturing) as graph:
        if how == "allocated":
            buffer = mr.allocate(SIZE, stream=capturing)
        elif how == "use":
            with buffer.use(capturing, write=True):
                pass
        elif how == "wrap":
            buffer = interop.wrap(Cai(buffer, stream=capturing.handle))
        elif how == "dlpack":
            buffer.__dlpack__(stream=capturing.handle)
        else:
            buffer.record_stream(capturing)
        cuda.write(capturing, buffer.handle, 7)
        seen = cuda.read(capturing, buffer.handle)
        del buffer
    for _ in range(2):
        interop.drain()
        neighbours = [interop.empty(SIZE, "uint8", stream=on) for on in (capturing, producer)]
        for neighbour in neighbours:
            neighbour.fill(1)
        assert (replayed(graph, seen) == 7).all() and mr.live_bytes == SIZE
        assert all((cuda.fetch(neighbour.handle) == 1).all() for neighbour in neighbours)
    with Latch(capturing):
        graph.replay()
        graph.destroy()
        assert mr.live_bytes == SIZE
    cuda.sync()
    assert eventually(lambda: mr.live_bytes == 0, interop.drain)


def test_fill_and_copy_are_captured():
    capturing, seen = interop.Stream(), cuda.pinned().take(SIZE)
    buffer, target = interop.empty(SIZE, "uint8"), interop.wrap(seen)
    cuda.sync()
    with Graph(capturing) as graph:
        buffer.fill(3, stream=capturing)
        buffer.copy_to(target, stream=capturing)
        with pytest.raises(BufferError, match="pageable"):
            buffer.copy_to(bytearray(SIZE), stream=capturing)
        with pytest.raises(RuntimeError, match="during a graph capture"):
            buffer.sync()
    assert (replayed(graph, seen) == 3).all()
    graph.destroy()


def test_a_write_outside_a_capture_is_not_published_into_it():
    capturing, outside = interop.Stream(), interop.Stream()
    buffer = interop.empty(SIZE, "uint8", stream=capturing)
    cuda.sync()
    with Graph(capturing) as graph:
        buffer.fill(4, stream=outside)
    assert (np.array(buffer) == 4).all()
    graph.destroy()


def test_past_the_budget_a_capturing_stream_is_not_made_to_wait():
    mr, capturing, reader = device(), interop.Stream(), interop.Stream()
    latch = Latch(reader, patience=0.2)
    mr.allocate(SIZE, stream=capturing).record_stream(reader)
    with Graph(capturing) as graph:
        interop.configure(max_held_bytes=0)
    assert latch.timed_out and mr.live_bytes == 0
    graph.destroy()


def test_trim_leaves_a_capturing_streams_cache_alone():
    mr, capturing = interop.DeviceMemoryResource(), interop.Stream()
    pointer = mr.allocate(SIZE, stream=capturing).handle
    with Graph(capturing) as graph:
        mr.trim()
    assert mr.allocate(SIZE, stream=capturing).handle == pointer
    graph.destroy()


def test_an_export_does_not_pull_its_stream_into_a_capture():
    capturing, outside = interop.Stream(), interop.Stream()
    buffer = interop.empty(SIZE, "uint8", stream=capturing)
    with Graph(capturing) as graph:
        buffer.__dlpack__(stream=outside.handle)
        with pytest.raises(BufferError, match="capture"):
            buffer.release()
    graph.destroy()


def test_an_export_that_needs_a_fence_is_refused_under_its_own_deferral():
    buffer, plain = interop.wrap(Cai(interop.empty(8, "uint8"))), interop.empty(8, "uint8")
    with interop.defer_cleanup():
        with pytest.raises(BufferError, match="unknown stream.*defer_cleanup"):
            buffer.__dlpack__()
        assert plain.__cuda_array_interface__["data"] == plain.__cuda_array_interface__["data"]


def test_an_export_that_needs_a_fence_waits_for_another_threads_capture():
    capturing, consumer = interop.Stream(), interop.Stream()
    buffer, exported = interop.wrap(Cai(interop.empty(8, "uint8"))), []
    loader = threading.Thread(
        target=lambda: exported.append(buffer.__dlpack__(stream=consumer.handle))
    )
    with Graph(capturing) as graph:
        loader.start()
        loader.join(0.1)
        assert not exported
    loader.join()
    assert exported
    graph.destroy()
