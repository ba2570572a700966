"""Promises 4 and 5: no early reuse, and no stall to achieve it."""

import weakref

import pytest
from support import cuda, sim
from support.cuda import SIZE, Latch, RawBlock, RawStream
from support.dlpack import Consumer
from support.resources import Cai, Recording

import interop

streams = pytest.mark.parametrize("kind", [interop.Stream, RawStream])


def use(buffer, stream):
    with buffer.use(stream):
        pass


ROUTES = {
    "use": use,
    "record_stream": lambda buffer, stream: buffer.record_stream(stream),
    "dlpack": lambda buffer, stream: buffer.__dlpack__(stream=stream.handle),
    "unordered dlpack": lambda buffer, stream: buffer.__dlpack__(stream=-1),
    "cai": lambda buffer, stream: buffer.__cuda_array_interface__,
    "unordered, then named": lambda buffer, stream: (
        buffer.__dlpack__(stream=-1),
        buffer.__dlpack__(stream=buffer.deallocation_stream.handle),
    ),
}


def device(**options):
    return Recording(interop.DeviceMemoryResource(), **options)


def late_reader(allocate, share, consumer, after_reading=lambda: None):
    """What a latched consumer reads, once the producer has dropped the block and allocated."""
    producer = interop.Stream()
    block = allocate(producer)
    cuda.write(producer, block.handle, 1)
    producer.sync()
    share(block, consumer)
    with Latch(consumer):
        seen = cuda.read(consumer, block.handle)
        after_reading()
        block.close()
        del block
        again = allocate(producer)
        cuda.write(producer, again.handle, 2)
        producer.sync()
        again.close()
    cuda.sync()
    return seen


def ours(stream):
    return interop.empty(SIZE, "uint8", stream=stream)


@pytest.mark.control
def test_control_a_plain_pool_corrupts_a_late_reader():
    with sim.expecting("race"):
        assert (late_reader(RawBlock, lambda *_: None, RawStream()) != 1).all()


@streams
@pytest.mark.parametrize("route", ROUTES)
def test_late_reader(kind, route):
    assert (late_reader(ours, ROUTES[route], kind()) == 1).all()


@pytest.mark.parametrize("route", ROUTES)
def test_late_reader_whose_stream_is_destroyed(route):
    consumer = RawStream()
    assert (late_reader(ours, ROUTES[route], consumer, consumer.destroy) == 1).all()


def test_late_reader_whose_stream_is_closed():
    consumer = interop.Stream()
    assert (late_reader(ours, use, consumer, consumer.close) == 1).all()


def test_late_reader_beyond_the_cap_on_users():
    def crowd(buffer, stream):
        for other in [interop.Stream() for _ in range(20)] + [stream]:
            buffer.record_stream(other)

    assert (late_reader(ours, crowd, interop.Stream()) == 1).all()


def test_context_ordering_covers_a_reader_that_said_nothing():
    def allocate(stream):
        interop.configure(ordering="auto")
        interop.empty(1, "uint8", stream=stream).close()  # the pool now caches for this stream
        interop.configure(ordering="context")
        return ours(stream)

    assert (late_reader(allocate, lambda *_: None, RawStream()) == 1).all()


def test_declared_ordering_covers_declared_streams():
    interop.configure(ordering="declared")
    assert (late_reader(ours, use, interop.Stream()) == 1).all()


@pytest.mark.control
def test_declared_ordering_leaves_unknown_streams_to_the_caller():
    interop.configure(ordering="declared")
    with sim.expecting("race"):
        assert (late_reader(ours, ROUTES["cai"], RawStream()) == 2).all()


def test_work_queued_after_the_capsule_is_dropped_still_counts():
    mr, consumer = device(), interop.Stream()
    buffer = mr.allocate(SIZE, stream=interop.Stream())
    Consumer(buffer.__dlpack__(stream=consumer.handle)).delete()
    with Latch(consumer):
        buffer.close()
        assert not mr.freed
    interop.drain()
    assert len(mr.freed) == 1


@pytest.mark.parametrize("end", ["close", "collection", "deleter"])
def test_a_stream_ordered_free_is_immediate_and_on_the_recorded_stream(end):
    mr, stream = device(), interop.Stream()
    buffer = mr.allocate(SIZE, stream=stream)
    pointer = buffer.handle
    with Latch(stream):
        consumer = Consumer(buffer.__dlpack__(stream=stream.handle)) if end == "deleter" else None
        if end == "close":
            buffer.close()
        del buffer
        if consumer:
            consumer.delete()
        assert mr.freed == [(pointer, SIZE, stream)]


def test_an_unordered_resource_waits_for_the_recorded_stream():
    mr, stream = device(stream_ordered=False), interop.Stream()
    buffer = mr.allocate(SIZE, stream=stream)
    with Latch(stream):
        buffer.close()
        assert not mr.freed
    stream.sync()
    assert len(mr.freed) == 1


@streams
def test_a_foreign_owner_is_let_go_only_when_its_work_is_done(kind):
    stream = kind()
    owner = Cai(ours(None), stream=stream.handle)
    alive, buffer = weakref.ref(owner), interop.wrap(owner)
    del owner
    with Latch(stream):
        buffer.close()
        assert alive() is not None
    interop.drain()
    assert alive() is None


@pytest.mark.parametrize("by_close", [False, True])
def test_moving_the_free_keeps_the_old_stream_as_a_user(by_close):
    mr, old, new = device(), interop.Stream(), interop.Stream()
    buffer = mr.allocate(SIZE, stream=old)
    with Latch(old):
        if not by_close:
            buffer.set_deallocation_stream(new)
        buffer.close(new if by_close else None)
        new.sync()
        assert not mr.freed
    interop.drain()
    assert [stream for *_, stream in mr.freed] == [new]


def test_an_untied_recorded_stream_gives_way_to_the_legacy_stream():
    mr, stream = device(), RawStream()
    buffer = mr.allocate(SIZE, stream=stream)
    with Latch(stream):
        cuda.write(stream, buffer.handle, 1)
        stream.destroy()
        buffer.close()
        assert not mr.freed
    interop.drain()
    assert [stream.handle for *_, stream in mr.freed] == [1]


@streams
def test_release_orders_the_returned_stream_after_all_users(kind):
    mr, reader = interop.DeviceMemoryResource(), kind()
    buffer = mr.allocate(SIZE, stream=interop.Stream())
    buffer.fill(1)
    with Latch(reader):
        with buffer.use(reader) as pointer:
            seen = cuda.read(reader, pointer)
        pointer, size, stream = buffer.release()
        cuda.write(stream, pointer, 2)
        mr.deallocate(pointer, size, stream=stream)
    cuda.sync()
    assert (seen == 1).all()


def test_a_buffer_whose_cai_was_read_keeps_its_share_until_it_dies():
    mr = device()
    buffer = mr.allocate(SIZE)
    assert buffer.__cuda_array_interface__
    with pytest.raises(BufferError, match="shared"):
        buffer.release()
    buffer.close()
    interop.drain()
    assert not mr.freed
    del buffer
    interop.drain()
    assert len(mr.freed) == 1


def test_a_release_does_not_chain_blocking_streams_through_the_legacy_stream():
    producer, consumer = RawStream(blocking=True), RawStream(blocking=True)
    source = Cai(ours(interop.Stream()))
    cuda.sync()
    with Latch(consumer):
        use(interop.wrap(source), consumer)
        cuda.write(producer, cuda.pinned().take(SIZE).ctypes.data, 2)
        cuda.sync(producer)
        assert not cuda.is_idle(consumer)
    cuda.sync()


def test_a_stuck_stream_holds_back_only_its_own_blocks():
    mr, stuck, moving = device(), interop.Stream(), interop.Stream()
    first, second = mr.allocate(1), mr.allocate(2)
    first.record_stream(stuck)
    second.record_stream(moving)
    with Latch(stuck):
        with Latch(moving):
            first.close()
            second.close()
        cuda.sync(moving)
        interop.empty(1, "uint8")
        assert [size for _, size, _ in mr.freed] == [2]


def test_past_the_budget_the_oldest_goes_back_behind_a_stream_wait():
    interop.configure(max_held_bytes=2 * SIZE)
    mr, producer, consumer = device(), interop.Stream(), interop.Stream()
    buffers = [mr.allocate(SIZE, stream=producer) for _ in range(3)]
    oldest = buffers[0].handle
    buffers[0].fill(1)
    with Latch(consumer):
        with buffers[0].use(consumer):
            seen = cuda.read(consumer, oldest)
        for buffer in buffers:
            assert not mr.freed
            buffer.record_stream(consumer)
            buffer.close()
        assert mr.freed == [(oldest, SIZE, producer)]
        mr.allocate(SIZE, stream=producer).fill(2)
    cuda.sync()
    assert (seen == 1).all()


def test_past_the_budget_an_unordered_resource_makes_the_host_wait():
    interop.configure(max_held_bytes=0)
    mr, stream = device(stream_ordered=False), interop.Stream()
    buffer = mr.allocate(SIZE, stream=stream)
    latch = Latch(stream, patience=0.05)
    buffer.close()
    assert latch.timed_out and len(mr.freed) == 1


def test_running_out_of_memory_drains_and_collects():
    class Single(Recording):
        taken = 0

        def allocate(self, size, *, stream=None):
            if self.taken > len(self.freed):
                raise MemoryError("the one block is taken")
            self.taken += 1
            return super().allocate(size, stream=stream)

    mr, consumer = Single(interop.DeviceMemoryResource()), interop.Stream()
    garbage = [interop.empty(SIZE, "uint8", mr=mr)]
    garbage[0].record_stream(consumer)
    garbage.append(garbage)
    latch = Latch(consumer, patience=0.2)
    del garbage
    kept = interop.empty(SIZE, "uint8", mr=mr)
    assert latch.timed_out and len(mr.freed) == 1
    with pytest.raises(interop.OutOfMemoryError, match="the one block is taken"):
        interop.empty(SIZE, "uint8", mr=kept.memory_resource)
