"""Promise 3: whoever gets the memory sees the writes that were queued before."""

import numpy as np
import pytest
from support import cuda, sim
from support.cuda import SIZE, Latch, RawBlock, RawStream
from support.resources import Cai, Dlpack

import interop

streams = pytest.mark.parametrize("kind", [interop.Stream, RawStream])


def zeros(stream=None, mr=None):
    buffer = interop.empty(SIZE, "uint8", stream=stream, mr=mr)
    buffer.fill(0)
    cuda.sync()
    return buffer


def by_use(buffer, stream):
    with buffer.use(stream) as pointer:
        return cuda.read(stream, pointer)


def by_dlpack(buffer, stream):
    buffer.__dlpack__(stream=stream.handle)
    return cuda.read(stream, buffer.handle)


def by_cai(buffer, _stream):
    interface = buffer.__cuda_array_interface__
    return cuda.read(interface["stream"], interface["data"][0])


def by_copy(buffer, stream):
    seen = cuda.pinned().take(SIZE)
    buffer.copy_to(interop.wrap(seen), stream=stream)
    return seen


readers = pytest.mark.parametrize("reader", [by_use, by_dlpack, by_cai, by_copy])


@pytest.mark.control
def test_control_an_unordered_reader_sees_stale_bytes():
    producer, consumer = RawStream(), RawStream()
    block = RawBlock(producer)
    cuda.write(producer, block.handle, 0)
    cuda.sync()
    with sim.expecting("race"), Latch(producer):
        cuda.write(producer, block.handle, 1)
        seen = cuda.read(consumer, block.handle)
        cuda.sync(consumer)
    block.close()
    assert (seen == 0).all()


def late_write(writer, buffer, reader):
    """What `reader` sees of a write that a latch holds back."""
    consumer = interop.Stream()
    with Latch(writer):
        cuda.write(writer, buffer.handle, 1)
        seen = reader(buffer, consumer)
        assert not seen.any()
    cuda.sync()
    return seen


@streams
@readers
def test_after_the_recorded_stream(kind, reader):
    producer = kind()
    assert late_write(producer, zeros(producer), reader).all()


@streams
@readers
@pytest.mark.parametrize("how", ["dlpack", "unordered dlpack", "cai", "record_stream", "moved"])
def test_after_another_writer(kind, reader, how):
    writer = kind()
    buffer = zeros(writer if how == "moved" else interop.Stream())
    if how == "moved":
        buffer.set_deallocation_stream(interop.Stream())
    elif how == "record_stream":
        buffer.record_stream(writer)
    elif how == "cai":
        assert buffer.__cuda_array_interface__
    else:
        buffer.__dlpack__(stream=writer.handle if how == "dlpack" else -1)
    assert late_write(writer, buffer, reader).all()


@streams
@readers
@pytest.mark.parametrize("named_by", ["producer", "caller", "both", "nobody"])
def test_after_a_wrapped_producer(kind, reader, named_by):
    producer, other = kind(), interop.Stream()
    source = Cai(zeros(), stream=producer.handle if named_by in ("producer", "both") else None)
    stream = {"caller": producer, "both": other}.get(named_by)
    assert late_write(producer, interop.wrap(source, stream=stream), reader).all()


@pytest.mark.parametrize("source", ["buffer", "cai", "dlpack"])
def test_wrap_orders_its_stream_after_the_producer(source):
    def read(buffer, stream):
        sources = {"buffer": buffer, "cai": Cai(buffer, stream=producer.handle)}
        wrapped = interop.wrap(sources.get(source) or Dlpack(buffer), stream=stream)
        assert wrapped.deallocation_stream == stream
        return cuda.read(stream, wrapped.handle)

    producer = interop.Stream()
    assert late_write(producer, zeros(producer), read).all()


@streams
@pytest.mark.parametrize("how", ["use", "fill", "copy_from"])
def test_a_write_waits_for_readers_and_the_recorded_stream_for_it(kind, how):
    recorded, reader, writer = interop.Stream(), kind(), kind()
    buffer, twos = zeros(recorded), zeros()
    twos.fill(2)
    with Latch(reader):
        before = by_use(buffer, reader)
        if how == "use":
            with buffer.use(writer, write=True) as pointer:
                cuda.write(writer, pointer, 2)
        else:
            getattr(buffer, how)(2 if how == "fill" else twos, stream=writer)
        after = cuda.read(recorded, buffer.handle)
    cuda.sync()
    assert (before == 0).all() and (after == 2).all()


def test_readers_do_not_wait_for_each_other():
    buffer, slow, fast = zeros(interop.Stream()), interop.Stream(), interop.Stream()
    with Latch(slow):
        by_use(buffer, slow)
        by_use(buffer, fast)
        fast.sync()
        assert not cuda.is_idle(slow)


def test_cai_joins_several_writers_without_stalling_the_producer():
    producer, writer = interop.Stream(), interop.Stream()
    buffer = zeros(producer)
    buffer.record_stream(writer)
    with Latch(writer):
        named = buffer.__cuda_array_interface__["stream"]
        producer.sync()
        assert named != producer.handle and not cuda.is_idle(named)


@streams
@pytest.mark.parametrize("resource", [interop.PinnedMemoryResource, interop.ManagedMemoryResource])
@pytest.mark.parametrize("export", [interop.Buffer.to_numpy, np.from_dlpack, np.asarray])
def test_the_host_waits_before_it_reads(kind, resource, export):
    producer = kind()
    buffer = zeros(producer, resource())
    latch = Latch(producer, patience=0.05)
    cuda.write(producer, buffer.handle, 1)
    array = export(buffer)
    assert latch.timed_out and array.all() and array.ctypes.data == buffer.handle


@streams
def test_sync_waits_for_every_user(kind):
    buffer, reader = zeros(), kind()
    latch = Latch(reader, patience=0.05)
    by_use(buffer, reader)
    buffer.sync()
    assert latch.timed_out


def test_a_copy_from_a_foreign_pinned_array_is_over_when_it_returns():
    stream, source = interop.Stream(), cuda.pinned().take(SIZE)
    buffer = zeros(stream)
    source[:] = 1
    Latch(stream, patience=0.05)
    buffer.copy_from(source)
    source[:] = 2
    assert (np.array(buffer) == 1).all()
