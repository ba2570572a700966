"""Every producer against every consumer route, with controls that leave interop out."""

import gc
import itertools
import time
import weakref

import pytest
from support import cuda
from support.cuda import Latch
from support.libraries import CONSUMERS, PRODUCERS, cupy, numba

import interop

# CuPy refuses every pinned capsule.
PAIRS = [
    pair
    for pair in itertools.product(PRODUCERS, CONSUMERS)
    if pair != ("pinned", "cupy.from_dlpack")
]


def waits_on_host(source, route):
    """These block by themselves, or give the host a pointer to read."""
    cpu_tensor = source == "pinned" and route in ("to_torch", "torch.from_dlpack")
    return cpu_tensor or route in ("cupy.asarray", "as_cuda_array")


def rehearsed(source, route, protected=True):
    """Compiles, loads and grows whatever would otherwise wait for a latch."""
    producer, consumer = PRODUCERS[source](), CONSUMERS[route]()
    while not cuda.are_independent(consumer.stream, producer.stream):
        producer = PRODUCERS[source]()
    share = producer.wrap if protected else lambda native: native
    blocks = [producer.allocate() for _ in range(2)]
    with producer.current():
        result = consumer.read(consumer.take(share(blocks[0][0])))
    cuda.sync()
    result()
    del blocks
    interop.drain()
    numba.current_context().memory_manager.deallocations.clear()
    return producer, consumer, share


def late_reader(producer, consumer, share, after_reading=lambda: None):
    native, address = producer.allocate()
    cuda.write(producer.stream, address, 1)
    cuda.sync()
    array = consumer.take(share(native))
    with consumer.hold():
        result = consumer.read(array)
        del native, array
        after_reading()
        again = [producer.allocate() for _ in range(2)]
        for _, address in again:
            cuda.write(producer.stream, address, 2)
        cuda.sync(producer.stream)
    cuda.sync()
    return result()


def early_reader(producer, consumer, share, blocks=False, head_start=0.02):
    native, address = producer.allocate()
    cuda.write(producer.stream, address, 0)
    cuda.sync()
    latch = Latch(producer.stream, patience=0.1 if blocks else cuda.PATIENCE)
    cuda.write(producer.stream, address, 1)
    array = consumer.take(share(native))
    result = consumer.read(array)
    cuda.becomes_idle(consumer.stream, head_start)  # an unordered read would finish now
    assert blocks or not latch.timed_out, "the export blocked the host"
    latch.open()
    cuda.sync()
    seen = result()
    assert consumer.address(array) == address
    return seen


@pytest.mark.parametrize(("source", "route"), PAIRS)
def test_same_address_and_no_stale_read(source, route):
    assert (early_reader(*rehearsed(source, route), waits_on_host(source, route)) == 1).all()


@pytest.mark.parametrize(("source", "route"), PAIRS)
def test_late_reader(source, route):
    assert (late_reader(*rehearsed(source, route)) == 1).all()


@pytest.mark.control
@pytest.mark.parametrize(
    ("source", "route"),
    [
        ("cupy", "torch.from_dlpack"),
        ("cupy", "torch.as_tensor"),
        ("cupy", "as_cuda_array"),
        ("cupy", "kernel argument"),
        ("torch", "cupy.from_dlpack"),
        ("torch", "cupy.asarray"),
        ("cuda.core", "torch.from_dlpack"),
        ("cuda.core", "cupy.from_dlpack"),
        ("rmm", "torch.as_tensor"),
    ],
)
def test_control_late_reader(source, route):
    assert (late_reader(*rehearsed(source, route, protected=False)) == 2).all()


@pytest.mark.control
@pytest.mark.parametrize(
    ("source", "route"),
    [
        ("cuda.core", "torch.from_dlpack"),
        ("cupy", "torch.as_tensor"),
        ("rmm", "cupy.asarray"),
        ("numba", "torch.as_tensor"),
    ],
)
def test_control_stale_read(source, route):
    assert (early_reader(*rehearsed(source, route, protected=False), head_start=1) == 0).all()


@pytest.mark.parametrize(("source", "route"), [pair for pair in PAIRS if "cupy" in pair[1]])
@pytest.mark.parametrize("owning", [True, False])
def test_late_reader_whose_cupy_stream_is_dropped(source, route, owning):
    """We keep a stream that CuPy owns alive. One that it only borrows is really destroyed."""
    producer, consumer, share = rehearsed(source, route)
    if not owning:
        consumer.stream = cupy.cuda.Stream.from_external(cuda.RawStream())
    alive = weakref.ref(consumer.stream)

    def drop_stream():
        del consumer.stream
        gc.collect()
        assert owning or alive() is None

    assert (late_reader(producer, consumer, share, drop_stream) == 1).all()
    # If the helper thread gave the block back, it drops the block's streams a moment later.
    deadline = time.monotonic() + 2
    while alive() and time.monotonic() < deadline:
        interop.drain()
    assert alive() is None


@pytest.mark.parametrize(("source", "route"), [pair for pair in PAIRS if not waits_on_host(*pair)])
def test_nothing_waits_for_a_held_consumer(source, route):
    producer, consumer, share = rehearsed(source, route)
    native, address = producer.allocate()
    with consumer.hold():
        buffer = share(native)
        result = consumer.read(consumer.take(buffer))
        del native
        buffer.close()
        del buffer
        other, address = producer.allocate()
        cuda.write(producer.stream, address, 2)
        seen = cuda.read(producer.stream, address)
        cuda.sync(producer.stream)
        assert (seen == 2).all() and not cuda.is_idle(consumer.stream)
    cuda.sync()
    result()
    del other


@pytest.mark.parametrize(("source", "route"), [p for p in PAIRS if p[1] != "kernel argument"])
def test_close_under_a_live_array(source, route):
    producer, consumer, share = rehearsed(source, route)
    native, address = producer.allocate()
    cuda.write(producer.stream, address, 1)
    with share(native) as buffer:
        array = consumer.take(buffer)
    del native, buffer
    interop.drain()
    again = [producer.allocate() for _ in range(2)]
    for _, address in again:
        cuda.write(producer.stream, address, 2)
    cuda.sync()
    result = consumer.read(array)
    cuda.sync()
    assert (result() == 1).all()
