"""Promise 7: a hand-over takes no extra memory, and memory comes back with no further call."""

import contextlib
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import cuda, sim
from support.cuda import SIZE, Graph, Latch, RawStream
from support.dlpack import Consumer
from support.resources import Cai, Recording, StreamKeyedPool
from support.threads import eventually, on_new_thread

import interop
from interop import _native

streams = pytest.mark.parametrize("kind", [interop.Stream, RawStream])
BLOCK = 32 << 20


def owned(stream, size=SIZE):
    """A Buffer on a foreign array, and a weak reference to that."""
    owner = Cai(interop.empty(size, "uint8", stream=stream), stream=stream.handle)
    return interop.wrap(owner), weakref.ref(owner)


@streams
@pytest.mark.parametrize("run", [lambda work: work(), on_new_thread], ids=["main", "worker"])
@pytest.mark.parametrize("is_hidden", [False, pytest.param(True, marks=pytest.mark.sim)])
def test_a_held_owner_is_let_go_unasked_beside_jax(kind, run, is_hidden, monkeypatch):
    monkeypatch.setattr(interop._callbacks, "library_hides_captures", lambda: True)

    def release_and_watch():
        cuda.prepare()
        (buffer, alive), consumer = owned(interop.Stream()), kind()
        buffer.record_stream(consumer)
        with Latch(consumer):
            del buffer
            assert not eventually(lambda: alive() is None, seconds=0.1)
        if is_hidden and kind is RawStream and run is on_new_thread:
            # This thread could be in one of JAX's captures, so the fence waits for its next call.
            assert not eventually(lambda: alive() is None, seconds=0.1)
            interop.empty(8, "uint8")
        return eventually(lambda: alive() is None)

    with sim.hidden_captures() if is_hidden else contextlib.nullcontext():
        assert run(release_and_watch)


@streams
@pytest.mark.parametrize("layer", [lambda upstream: upstream, Recording])
def test_a_held_block_goes_back_unasked(kind, layer):
    mr, consumer, before = layer(interop.DeviceMemoryResource()), kind(), _native.unreturned()
    with Latch(consumer):
        mr.allocate(SIZE).record_stream(consumer)
        assert _native.unreturned() > before
    assert eventually(lambda: _native.unreturned() == before)


def test_a_graphs_memory_goes_back_unasked():
    mr, stream = Recording(interop.DeviceMemoryResource()), interop.Stream()
    with Graph(stream) as graph:
        interop.empty(SIZE, "uint8", stream=stream, mr=mr)
    graph.destroy()
    assert eventually(lambda: mr.freed)


@pytest.mark.parametrize("guard", ["seen", "deferred", "announced"])
def test_neither_the_helper_nor_drain_fences_during_a_capture(guard):
    mr = Recording(interop.DeviceMemoryResource())
    stream = interop.Stream() if guard == "seen" else RawStream()
    buffer = mr.allocate(SIZE, stream=RawStream())
    deferral = interop.defer_cleanup() if guard == "deferred" else contextlib.nullcontext()
    with deferral, Graph(stream, announced=guard == "announced") as graph:
        del buffer
        assert not eventually(lambda: mr.freed, seconds=0.15)
        interop.drain()
        assert not mr.freed
    assert eventually(lambda: mr.freed)
    graph.destroy()


def test_no_stream_is_touched_while_a_capture_begins():
    mr, stream = Recording(interop.DeviceMemoryResource()), interop.Stream()
    buffers = [mr.allocate(SIZE), interop.empty(33 << 20, "uint8", stream=stream)]
    buffers[0].record_stream(stream)
    exported, notice = interop.empty(SIZE, "uint8", stream=stream), _native.CaptureNotice()
    before = _native.unreturned()
    with ThreadPoolExecutor(1) as pool:
        try:
            pool.submit(buffers.clear).result()
            export = pool.submit(exported.__dlpack__, stream=1)
            assert not eventually(export.done, seconds=0.1) and _native.unreturned() == before
        finally:
            notice.end()
        assert export.result(10)
    assert eventually(lambda: _native.unreturned() == before - SIZE - (33 << 20))


def test_a_capture_waits_for_cleanup_that_is_under_way():
    class Slow(Recording):
        def deallocate(self, ptr, size, *, stream=None):
            inside.set()
            time.sleep(0.1)
            super().deallocate(ptr, size, stream=stream)

    mr, inside = Slow(interop.DeviceMemoryResource()), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: mr.allocate(SIZE).close())
        inside.wait(10)
        _native.CaptureNotice().end()
        assert mr.freed


def test_a_deleter_on_a_worker_has_let_go_when_it_returns():
    def drop():
        cuda.prepare()
        buffer, alive = owned(interop.Stream())
        consumer = Consumer(buffer.__dlpack__(stream=1))
        buffer.close(), cuda.sync()
        deleter, address = consumer.managed.deleter, consumer.address
        deleter(address)  # without the GIL, as torch calls it
        return alive() is None

    assert all(on_new_thread(drop) for _ in range(20))


@streams
def test_wrap_waits_until_few_dropped_arrays_are_held(kind):
    allowed = 2
    producer, consumer = interop.Stream(), kind()
    blocks = [interop.empty(BLOCK, "uint8", stream=producer) for _ in range(allowed + 1)]
    owners = [Cai(block, stream=producer.handle) for block in blocks]
    oldest = weakref.ref(owners[-1])
    with ThreadPoolExecutor(1, initializer=cuda.prepare) as pool:
        with Latch(consumer):
            for _ in range(allowed):
                interop.wrap(owners.pop()).record_stream(consumer)
            one_more = pool.submit(lambda: (interop.wrap(owners.pop()), oldest()))
            assert not eventually(one_more.done, seconds=0.2)
        assert one_more.result(10)[1] is None


def test_wrap_waits_for_an_array_that_another_thread_is_giving_back():
    class Slow(Cai):
        def __del__(self):
            inside.set()
            time.sleep(0.1)
            back.set()

    inside, back, consumer = threading.Event(), threading.Event(), interop.Stream()
    block = interop.empty(BLOCK, "uint8")
    with Latch(consumer):
        interop.wrap(Slow(block, stream=1)).record_stream(consumer)
    assert inside.wait(10)
    assert interop.wrap(Cai(block, stream=1)) and back.is_set()


def test_small_arrays_never_make_it_wait():
    producer, consumer = interop.Stream(), interop.Stream()
    pairs = [owned(producer) for _ in range(200)]
    with Latch(consumer):
        for buffer, _ in pairs:
            buffer.record_stream(consumer)
            buffer.close()
        assert owned(producer) and all(alive() for _, alive in pairs)


def test_a_stuck_stream_does_not_hold_up_another_streams_arrays():
    stuck, moving = interop.Stream(), interop.Stream()
    buffers, other = [owned(stuck, BLOCK)[0] for _ in range(3)], interop.empty(8, "u1")
    with Latch(stuck):
        buffers.clear()
        assert interop.wrap(Cai(other, stream=moving.handle))


@pytest.mark.parametrize("plain", [True, False], ids=["cuMemAlloc", "stream-ordered"])
def test_short_lived_streams_share_another_librarys_cache(plain):
    pool = StreamKeyedPool(plain)
    mr = pool.resource()
    for value in range(50):
        buffer = mr.allocate(SIZE, stream=interop.Stream())
        buffer.fill(value), buffer.sync()
        del buffer
    assert pool.blocks == 1


@pytest.mark.parametrize("plain", [True, False], ids=["cuMemAlloc", "stream-ordered"])
def test_a_busy_stream_keeps_its_part_of_that_cache(plain):
    mr, first, second = StreamKeyedPool(plain).resource(), interop.Stream(), interop.Stream()
    buffer = mr.allocate(SIZE, stream=first)
    buffer.fill(1), cuda.sync()
    Latch(first, patience=0.2)
    seen = cuda.read(first, buffer.handle)
    del buffer, first
    mr.allocate(SIZE, stream=second).fill(2)
    cuda.sync()
    assert (seen == 1).all()


@pytest.mark.sim
def test_a_pool_that_works_on_its_streams_is_ordered_with_a_borrowed_name():
    pool = StreamKeyedPool(plain=False)
    mr = pool.resource()
    mr.allocate(1, stream=interop.Stream()).sync()
    buffer = mr.allocate(SIZE, stream=interop.Stream())
    buffer.fill(1)
    del buffer
    mr.trim()
    assert pool.names == 1 and not sim.take_violations()


def test_small_blocks_linger_before_another_librarys_pool_only_for_a_moment():
    pool = StreamKeyedPool(plain=True)
    mr = pool.resource()
    for size in [*range(1, 100), *[1 << 20] * 3, (1 << 20) + 1]:
        [mr.allocate(size) for _ in range(6)]
        assert pool.in_use <= 16 and pool.bytes_in_use <= 4 << 20
    mr.allocate(8)
    interop.drain()
    assert not pool.in_use
    mr.allocate(8)
    assert eventually(lambda: not pool.in_use)


def test_threads_under_a_limit_meet_no_false_exhaustion():
    mr, consumer = interop.LimitResource(interop.DeviceMemoryResource(), 8 * SIZE), interop.Stream()
    Latch(consumer, patience=0.2)
    [mr.allocate(SIZE).record_stream(consumer) for _ in range(8)]

    def work(_):
        for _ in range(20):
            buffer = mr.allocate(SIZE)
            Latch(consumer, patience=0.001)
            buffer.record_stream(consumer)
            del buffer

    with ThreadPoolExecutor(8, initializer=cuda.prepare) as pool:
        list(pool.map(work, range(8)))
    assert mr.peak_bytes == 8 * SIZE


@pytest.mark.parametrize("where", ["waiting", "freeing"])
def test_drain_waits_for_a_block_that_another_thread_has(where):
    class Slow(Recording):
        def deallocate(self, ptr, size, *, stream=None):
            inside.set()
            time.sleep(0.2)
            super().deallocate(ptr, size, stream=stream)

    mr, consumer, inside = Slow(interop.DeviceMemoryResource()), interop.Stream(), threading.Event()
    Latch(consumer, patience=0.2)
    mr.allocate(SIZE).record_stream(consumer)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(interop.drain)
        inside.wait(10 if where == "freeing" else 0.05)
        interop.drain()
        assert mr.freed


def test_drain_returns_while_another_thread_keeps_releasing():
    stop, consumer, released = threading.Event(), interop.Stream(), []

    def release():
        cuda.prepare()
        for _ in range(5000):
            Latch(consumer, patience=0.004)
            released.append(interop.empty(SIZE, "uint8").record_stream(consumer))
            if stop.wait(0.002):
                return True

    with ThreadPoolExecutor(1) as pool:
        stopped = pool.submit(release)
        assert eventually(lambda: len(released) > 10)
        interop.drain()
        stop.set()
        assert stopped.result()
    cuda.sync()
