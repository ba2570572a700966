"""Promise 9: a consumer waits for the block, and not for its stream, where that is known."""

import numpy as np
import pytest
from support import cuda
from support.cuda import SIZE, Graph, Latch, RawStream
from support.resources import Cai
from support.threads import eventually

import interop

HALF = SIZE // 2


def written(stream, value=7, mr=None):
    """A wrapped array with a write that is queued, and late."""
    block = interop.empty(SIZE, "uint8", stream=stream, mr=mr)
    cuda.write(stream, block.handle, 0), cuda.sync()
    Latch(stream, patience=0.1)
    cuda.write(stream, block.handle, value)
    return interop.wrap(Cai(block, stream=stream.handle))


def read_on(stream, buffer):
    buffer.__dlpack__(stream=stream.handle, max_version=(1, 0))
    return cuda.read(stream, interop._native.address_of(buffer), buffer.nbytes)


def waits_for(latched, consumer, buffer):
    """Whether an export makes the consumer wait for later work on the latched stream."""
    with Latch(latched):
        buffer.__dlpack__(stream=consumer.handle, max_version=(1, 0))
        cuda.write(consumer, cuda.pinned().take(1).ctypes.data, 0, 1)
        waited = not cuda.becomes_idle(consumer, 0.4)
    cuda.sync()
    return waited


@pytest.mark.parametrize("readonly", [False, True])
def test_an_export_waits_for_the_marked_writes_and_no_later_work(readonly):
    upload, compute = cuda.independent_streams()
    buffer = written(upload)
    assert buffer.mark_ready() is buffer and not buffer.is_ready
    with Latch(upload):
        seen = read_on(compute, buffer.view(readonly=readonly))
        compute.sync()
        assert (seen == 7).all() and buffer.is_ready == readonly


@pytest.mark.control
def test_control_without_the_mark_it_waits_for_the_stream():
    upload, compute = cuda.independent_streams()
    assert waits_for(upload, compute, written(upload))


@pytest.mark.parametrize("kind", [interop.Stream, RawStream])
def test_the_mark_covers_every_writer_of_the_bytes(kind):
    upload, other, compute = interop.Stream(), kind(), interop.Stream()
    buffer = written(upload)
    again = interop.wrap(Cai(buffer, stream=upload.handle))
    again.__dlpack__(stream=other.handle)
    Latch(other, patience=0.2)
    cuda.write(other, buffer.handle, 9)
    seen = read_on(compute, buffer.mark_ready())
    cuda.sync()
    assert (seen == 9).all()


WRITERS = {
    "fill": lambda buffer, stream: buffer.fill(1),
    "copy_from": lambda buffer, stream: buffer[:8].copy_from(np.ones(8, "uint8")),
    "use": lambda buffer, stream: buffer.use(write=True).__enter__(),
    "an export": lambda buffer, stream: buffer[8:].__dlpack__(stream=stream.handle),
    "an unordered export": lambda buffer, stream: buffer.__dlpack__(stream=-1),
    "CAI": lambda buffer, stream: buffer.__cuda_array_interface__,
    "record_stream": lambda buffer, stream: buffer.record_stream(stream),
    "another wrap": lambda buffer, stream: interop.wrap(Cai(buffer[8:], stream=stream.handle)),
    "a move": lambda buffer, stream: buffer.set_deallocation_stream(interop.Stream()),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_new_writer_ends_it(writer):
    upload, compute = cuda.independent_streams()
    buffer = written(upload).mark_ready()
    cuda.sync()
    kept = WRITERS[writer](buffer, upload)
    assert waits_for(upload, compute, buffer.view(readonly=True))
    del kept


@pytest.mark.parametrize("marked_first", [False, True])
@pytest.mark.parametrize("reads_on", ["the recorded stream", "another"])
def test_a_writer_still_waits_for_readers(marked_first, reads_on):
    upload, writer = interop.Stream(), interop.Stream()
    reader = interop.Stream() if reads_on == "another" else upload
    buffer = written(upload)
    if marked_first:
        buffer.mark_ready()
    Latch(reader, patience=0.2)
    seen = read_on(reader, buffer.view(readonly=True))
    if not marked_first:
        buffer.mark_ready()
    with buffer.use(writer, write=True) as pointer:
        cuda.write(writer, pointer, 9)
    cuda.sync()
    assert (seen == 7).all()


def test_each_slot_of_a_ring_has_its_own():
    upload, compute = cuda.independent_streams()
    ring = written(upload).view(shape=(2, HALF))
    ring[0].mark_ready()
    ring[1].fill(1)
    assert not waits_for(upload, compute, ring[0, 8:].view(readonly=True))
    assert waits_for(upload, compute, ring.view(readonly=True))
    assert waits_for(upload, compute, ring[1])
    assert not waits_for(upload, compute, ring[0])


def test_so_has_each_slot_of_a_ring_that_we_copy_into():
    upload, compute = cuda.independent_streams()
    source, ring = written(upload), interop.empty((2, SIZE), "uint8", stream=upload)
    ring[0].copy_from(source)
    ring[0].mark_ready()
    with Latch(upload):
        ring[1].copy_from(source)
        seen = read_on(compute, ring[0])
        compute.sync()
    assert (seen == 7).all()


def test_a_marked_column_says_nothing_of_the_next():
    upload, compute = cuda.independent_streams()
    table = written(upload).view(shape=(HALF, 2), readonly=True)
    table[:, 0].mark_ready()
    assert not waits_for(upload, compute, table[:, 0])
    assert waits_for(upload, compute, table[:5, 1])


def test_it_outlasts_an_earlier_buffer_on_the_same_bytes():
    upload, compute = cuda.independent_streams()
    earlier = written(upload)
    buffer = interop.wrap(Cai(earlier, stream=upload.handle))
    later = interop.wrap(Cai(earlier, stream=upload.handle)).mark_ready()
    del buffer
    interop.drain()
    assert not waits_for(upload, compute, later)


READS = {
    "to_numpy": lambda buffer: buffer.to_numpy(copy=None),
    "numpy.array": np.array,
    "tobytes": lambda buffer: np.frombuffer(buffer.tobytes(), "uint8"),
    "sync": lambda buffer: buffer.sync() or np.array(buffer),
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("mr", [interop.PinnedMemoryResource, interop.DeviceMemoryResource])
def test_the_host_waits_for_our_own_copy_alone(read, mr):
    stream = interop.Stream()
    np.array(written(stream, value=3).copy(mr=mr()))  # so that the memory and a side stream exist
    result = written(stream).copy(mr=mr())
    assert not result.is_ready
    with Latch(stream):
        assert (READS[read](result) == 7).all()


SHOWN = {
    "its address": lambda buffer: buffer.handle,
    "a capsule": lambda buffer: buffer.__dlpack__(stream=buffer.deallocation_stream.handle),
    "use": lambda buffer: buffer.use().__enter__(),
    "CAI": lambda buffer: buffer.view(readonly=True).__cuda_array_interface__,
}


@pytest.mark.parametrize("shown", SHOWN)
def test_a_copy_says_nothing_of_memory_that_someone_else_can_write(shown):
    upload, compute = cuda.independent_streams()
    buffer = interop.empty(SIZE, "uint8", stream=upload)
    SHOWN[shown](buffer)
    buffer.copy_from(np.ones(SIZE, "uint8"))
    assert waits_for(upload, compute, buffer.view(readonly=True))


def test_taking_the_address_ends_what_a_copy_began():
    upload, compute = cuda.independent_streams()
    buffer = written(upload).copy()
    assert not waits_for(upload, compute, buffer.view(readonly=True))
    Latch(upload, patience=0.1)
    cuda.write(upload, buffer.handle, 9)
    seen = read_on(compute, buffer)
    cuda.sync()
    assert (seen == 9).all()


def test_memory_that_a_graph_writes_is_never_ready_by_itself():
    stream, compute = cuda.independent_streams()
    source, buffer = written(stream), interop.empty(SIZE, "uint8", stream=stream)
    with Graph(stream) as graph:
        buffer.copy_from(source)
        assert buffer.mark_ready() is buffer and not buffer.is_ready
    buffer.copy_from(np.ones(SIZE, "uint8"))
    Latch(stream, patience=0.1)
    graph.replay()
    seen = read_on(compute, buffer)
    cuda.sync(), graph.destroy()
    assert (seen == 7).all()


@pytest.mark.parametrize("kind", [interop.Stream, RawStream])
def test_is_ready_follows_the_writers_and_never_blocks(kind):
    buffer, writer, reader = interop.zeros(SIZE, "uint8"), kind(), interop.Stream()
    buffer.view(readonly=True).record_stream(reader)
    buffer.record_stream(writer)
    with Latch(writer):
        assert not buffer.is_ready
    assert eventually(lambda: buffer.is_ready)
    if kind is interop.Stream:
        with Latch(reader):
            assert buffer.is_ready


def test_host_and_empty_memory_is_always_ready_and_a_closed_buffer_is_refused():
    for buffer in (interop.wrap(np.zeros(4)), interop.empty(0, "uint8")):
        assert buffer.mark_ready().is_ready
        buffer.close()
        for use in (buffer.mark_ready, lambda buffer=buffer: buffer.is_ready):
            with pytest.raises(ValueError, match="closed"):
                use()
