"""VirtualMemoryResource.grow(), in place and by remapping."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver
from support import cuda, sim
from support.cuda import SIZE, Graph, Latch, RawStream
from support.dlpack import Consumer
from support.resources import Cai, Recording

import interop
from interop import VirtualMemoryResource

MIB = 1 << 20
PAGE = 2 * MIB


@pytest.fixture(params=["in place", "remapped"])
def mr(request):
    """With room for one page only, any growth beyond it has to move."""
    before = sim.library and sim.count("virtual")
    mr = VirtualMemoryResource(reserve=None if request.param == "in place" else PAGE)
    mr.moves = request.param == "remapped"
    yield mr
    interop.drain()
    assert before == (sim.library and sim.count("virtual"))


def pattern(size):
    return (np.arange(size) % 251).astype(np.uint8)


def live():
    gc.collect(), interop.drain()
    return sum(share.live for share in interop.report().shares)


def is_mapped(address):
    asked = [driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE]
    status, answers = driver.cuPointerGetAttributes(1, asked, address)
    return not status and bool(answers[0])


@pytest.mark.parametrize("size", [1, 1001, PAGE - 1, PAGE])
@pytest.mark.parametrize("new_size", [PAGE + 1, 2 * PAGE, 5 * PAGE + 12345])
def test_the_bytes_are_the_same(mr, size, new_size):
    small = mr.allocate(size)
    small.copy_from(pattern(size))
    large = mr.grow(small, new_size)
    assert (large.handle != small.handle) == mr.moves
    assert (small.nbytes, large.shape, large.dtype) == (size, (new_size,), np.uint8)
    assert large.memory_resource is mr and (np.array(large)[:size] == pattern(size)).all()
    large.fill(9)
    assert (np.array(small) == 9).all()
    small.fill(4)
    assert np.array(large)[size - 1 : size + 1].tolist() == [4, 9]


def test_growth_within_the_last_page_maps_nothing(mr):
    small = mr.allocate(10)
    assert mr.grow(small, 10).handle == mr.grow(small, PAGE).handle == small.handle


def test_a_long_series(mr):
    buffers, size = [mr.allocate(1000)], 1000
    buffers[0].fill(0)
    for step in range(1, 12):
        buffers.append(mr.grow(buffers[-1], size + 3 * MIB + 7))
        buffers[-1].view(offset=size).fill(step)
        size = buffers[-1].nbytes
    addresses = len({buffer.handle for buffer in buffers})
    assert 2 < addresses <= 5 if mr.moves else addresses == 1
    expected = np.repeat(np.arange(12, dtype=np.uint8), [1000] + [3 * MIB + 7] * 11)
    assert all((np.array(buffer) == expected[: buffer.nbytes]).all() for buffer in buffers)
    again = mr.grow(buffers[0], size)
    assert again.handle == buffers[-1].handle and (np.array(again) == expected).all()


def test_typed_read_only_and_empty_buffers(mr):
    table = interop.empty((4, 3), "float32", mr=mr)
    table.fill(1.5)
    longer = mr.grow(table.view(readonly=True), 12 * MIB).view("float32", (-1, 3))
    assert longer.readonly and (np.array(longer)[:4] == 1.5).all()
    stream = interop.Stream()
    first = mr.grow(mr.allocate(0, stream=stream), 100)
    assert first.deallocation_stream == stream and mr.grow(first, 3 * MIB).nbytes == 3 * MIB


@pytest.mark.parametrize("last", [0, 1])
def test_either_may_be_the_last(mr, last):
    buffers = [mr.allocate(SIZE)]
    buffers[0].fill(3)
    exported = Consumer(buffers[0].__dlpack__())
    buffers.append(mr.grow(buffers[0], 3 * PAGE))
    addresses = buffers[0].handle, buffers[1].handle + 2 * PAGE
    buffers.pop(1 - last).close(), interop.drain()
    assert (np.array(buffers[0])[:SIZE] == 3).all()
    buffers.pop().close(), interop.drain()
    assert (cuda.fetch(addresses[0]) == 3).all()
    exported.delete(), interop.drain()
    assert not any(map(is_mapped, addresses))


@pytest.mark.parametrize("kind", [interop.Stream, RawStream])
@pytest.mark.parametrize("through", ["small", "large"])
def test_nothing_is_unmapped_under_a_late_reader(mr, kind, through):
    reader, small = kind(), mr.allocate(SIZE, stream=interop.Stream())
    small.fill(1)
    with Latch(reader):
        large = mr.grow(small, 3 * PAGE)
        with (small if through == "small" else large).use(reader) as pointer:
            seen = cuda.read(reader, pointer)
        small.close(), large.close()
        assert sum(share.held for share in interop.report().shares) == 3 * PAGE
        assert is_mapped(pointer)
    interop.drain()
    assert (seen == 1).all() and not is_mapped(pointer)


def early_reader(mr, declared):
    writer, reader = interop.Stream(), interop.Stream()
    small = mr.allocate(SIZE, stream=interop.Stream())
    small.fill(0)
    large = mr.grow(small, 3 * PAGE)
    cuda.sync()
    with Latch(writer):
        if declared:
            small.record_stream(writer)
        cuda.write(writer, small.handle, 1)
        with large.use(reader) as pointer:
            seen = cuda.read(reader, pointer)
        cuda.becomes_idle(reader, 0.02 if declared else 1)
    cuda.sync()
    return seen


def test_a_write_through_the_old_buffer_is_fresh_in_the_new(mr):
    assert (early_reader(mr, declared=True) == 1).all()


@pytest.mark.control
def test_control_an_undeclared_write():
    assert (early_reader(VirtualMemoryResource(reserve=PAGE), declared=False) == 0).all()


def test_growth_and_release_during_a_capture(mr):
    stream, small, other = interop.Stream(), mr.allocate(SIZE), mr.allocate(SIZE)
    with Graph(stream) as graph:
        other.close()
        large = mr.grow(small, 3 * PAGE)
        large.fill(5, stream=stream)
    graph.replay(), stream.sync()
    assert (np.array(small) == 5).all()
    graph.destroy()


def test_adaptors_count_growth(mr):
    before, limited = live(), interop.LimitResource(mr, 4 * PAGE)
    tracked = interop.TrackingResource(limited)
    large = mr.grow(tracked.allocate(100), 3 * PAGE)
    assert limited.live_bytes == tracked.live()[0].size == 3 * PAGE
    with pytest.raises(interop.OutOfMemoryError, match="limit of 8.0 MiB"):
        mr.grow(large, 4 * PAGE + 1)
    assert live() - before == 3 * PAGE
    large.close(), interop.drain()
    assert (limited.live_bytes, tracked.peak_bytes) == (0, 3 * PAGE)
    assert tracked.allocate(4 * PAGE)


def test_a_python_resource_gets_back_the_original_block(mr):
    recording = Recording(mr)
    small = recording.allocate(100)
    pointer = small.handle
    mr.grow(small, 3 * PAGE), small.close(), interop.drain()
    assert [freed[:2] for freed in recording.freed] == [(pointer, 100)]


def test_threads_grow_one_block(mr):
    before, small = live(), mr.allocate(SIZE)
    small.fill(2)
    with ThreadPoolExecutor(8) as pool:
        grown = list(pool.map(lambda pages: mr.grow(small, pages * MIB), range(1, 33)))
    assert all((np.array(buffer.view(shape=SIZE)) == 2).all() for buffer in grown)
    assert live() - before == 32 * MIB


def test_refusals(mr):
    buffer = mr.allocate(100)
    for bad, size, error, message in [
        (buffer, 99, ValueError, "new_size is 99 bytes, but the buffer has 100"),
        (buffer, -1, ValueError, "new_size must not be negative"),
        (buffer, 200.0, TypeError, "new_size: expected an integer"),
        (buffer, 1 << 50, interop.OutOfMemoryError, "the GPU has only"),
        (buffer.view(offset=1), 200, ValueError, "does not start at its block's first byte"),
        (buffer.view(shape=5, strides=2), 200, ValueError, "not C-contiguous"),
        (interop.empty(100, "uint8"), 200, ValueError, "did not come from this"),
        (interop.empty(0, "uint8"), 200, ValueError, "did not come from this"),
        (VirtualMemoryResource().allocate(100), 200, ValueError, "did not come from this"),
        (interop.wrap(Cai(buffer)), 200, ValueError, "did not come from this"),
        ([1], 200, TypeError, "takes an interop.Buffer, not a list"),
    ]:
        with pytest.raises(error, match=message):
            mr.grow(bad, size)
    buffer.close()
    with pytest.raises(ValueError, match="closed"):
        mr.grow(buffer, 200)
    with pytest.raises(BufferError, match="has grown"):
        mr.grow(mr.allocate(1), 2).release()
    with pytest.raises(ValueError, match="reserve: 'much' is not a size"):
        VirtualMemoryResource(reserve="much")


@pytest.mark.sim
def test_a_failure_at_any_step_changes_nothing(mr):
    failed = set()
    for nth in range(1, 20):
        tracked = interop.TrackingResource(mr)
        small = mr.grow(tracked.allocate(SIZE), 2 * PAGE)
        small.fill(1)
        before = sim.count("virtual")
        with sim.failing("cuMem", nth) as struck:
            try:
                mr.grow(small, 9 * PAGE)
            except interop.CUDAError:
                assert (sim.count("virtual"), tracked.live_bytes) == (before, 2 * PAGE)
        failed.update(struck)
        large = mr.grow(small, 9 * PAGE)
        large.view(offset=2 * PAGE).fill(2)
        assert np.array(large)[2 * PAGE - 1 : 2 * PAGE + 1].tolist() == [1, 2]
        small.close(), large.close(), interop.drain()
    moving = {"cuMemAddressReserve"} if mr.moves else set()
    assert failed == {"cuMemCreate", "cuMemMap", "cuMemSetAccess"} | moving


@pytest.mark.sim
def test_running_out_drains_first_and_takes_fewer_addresses(mr):
    held, reader = mr.allocate(3 << 30), interop.Stream()
    held.record_stream(reader)
    Latch(reader, patience=0.1)
    held.close()
    with sim.failing("cuMemAddressReserve", code=2):
        small = mr.allocate(SIZE)
    assert mr.grow(small, 2 << 30).handle != small.handle
