"""No wait is skipped because a graph capture is open."""

import pytest
from support import cuda
from support.cuda import SIZE, Graph, Latch, RawStream
from support.resources import Cai
from support.threads import on_new_thread

import interop

threads = pytest.mark.parametrize("run", [lambda work: work(), on_new_thread], ids=["own", "other"])


def written_late(stream):
    """A Buffer whose 7s are queued on `stream` behind a latch, and that latch."""
    buffer = interop.empty(SIZE, "uint8", stream=stream)
    buffer.fill(0), cuda.sync()
    latch = Latch(stream)
    cuda.write(stream, buffer.handle, 7)
    return buffer, latch


def read_early(stream, buffer, latch):
    seen = cuda.read(stream, buffer.handle)
    cuda.becomes_idle(stream, 0.05)
    with latch:
        pass
    cuda.sync()
    return seen


@threads
@pytest.mark.parametrize("how", ["dlpack", "cai", "wrap"])
def test_an_export_from_the_legacy_stream_while_a_blocking_one_captures(run, how):
    blocking, consumer = RawStream(blocking=True), interop.Stream()
    buffer, latch = written_late(1)

    def export():
        if how == "cai":
            return buffer.__cuda_array_interface__["stream"]
        if how == "wrap":
            return interop.wrap(Cai(buffer, stream=1), stream=consumer).deallocation_stream
        return buffer.__dlpack__(stream=consumer.handle) and consumer

    with Graph(blocking) as graph:
        ordered = run(export)
    assert (read_early(ordered, buffer, latch) == 7).all()
    graph.destroy()


@threads
def test_an_export_to_the_legacy_stream_while_a_blocking_one_captures(run):
    blocking = RawStream(blocking=True)
    buffer, latch = written_late(interop.Stream())
    with Graph(blocking) as graph:
        run(lambda: buffer.__dlpack__(stream=1))
    assert (read_early(1, buffer, latch) == 7).all()
    graph.destroy()


@threads
@pytest.mark.parametrize("announced", [False, True])
def test_an_export_from_a_capturing_stream_waits_for_its_earlier_work(run, announced):
    capturing, consumer = interop.Stream(), interop.Stream()
    buffer, latch = written_late(capturing)
    with Graph(capturing, announced) as graph:
        run(lambda: buffer.__dlpack__(stream=consumer.handle))
    assert (read_early(consumer, buffer, latch) == 7).all()
    graph.destroy()


@pytest.mark.parametrize("kind", [interop.Stream, RawStream])
def test_a_graph_waits_for_work_that_was_pending_when_it_took_the_memory(kind):
    producer, capturing = kind(), interop.Stream()
    buffer, latch = written_late(producer)
    with Graph(capturing) as graph, buffer.use(capturing) as pointer:
        seen = cuda.read(capturing, pointer)
    graph.replay()
    cuda.becomes_idle(capturing, 0.05), latch.open(), cuda.sync()
    assert (seen == 7).all()
    graph.destroy()


def test_a_wait_that_cannot_be_had_is_an_error():
    first, second = interop.Stream(), interop.Stream()
    buffer = interop.empty(SIZE, "uint8", stream=RawStream())
    # The first keeps the second from a fence. A graph cannot be instantiated inside a capture.
    with Graph(first) as outer:
        cuda.call("cuStreamBeginCapture", second.handle, cuda.driver_capture_mode())
        with pytest.raises(BufferError, match="queued before a graph capture"):
            buffer.__dlpack__(stream=second.handle)
        inner = cuda.call("cuStreamEndCapture", second.handle)
    outer.destroy(), cuda.call("cuGraphDestroy", inner)
