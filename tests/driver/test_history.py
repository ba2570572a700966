"""Promise 8: Buffers on the same bytes order each other, however each was made."""

import functools

import numpy as np
import pytest
from support import cuda, sim
from support.cuda import SIZE, Latch, RawStream
from support.resources import Cai, Dlpack
from support.threads import on_new_thread

import interop
from interop import Buffer

streams = pytest.mark.parametrize("kind", [interop.Stream, RawStream])
HALF = SIZE // 2
idle = functools.cache(interop.Stream)


def raw(size=SIZE):
    """Memory that interop has never seen, as an array that names an idle stream."""
    block = cuda.RawBlock(1, size)
    block.nbytes = size
    cuda.write(1, block.handle, 0, size), cuda.sync()
    return Cai(block, stream=idle().handle)


def part(array, start, stop):
    where = {"data": (array.memory.handle + start, False), "shape": (stop - start,)}
    return interop.wrap(Cai(array.memory, stream=idle().handle, **where))


def write(buffer, stream, value):
    """Through an export, which does not make the recorded stream wait."""
    buffer.__dlpack__(stream=stream.handle)
    cuda.write(stream, buffer.handle, value, buffer.nbytes)


def read(buffer, stream):
    with buffer.use(stream) as pointer:
        return cuda.read(stream, pointer, buffer.nbytes)


ALIASES = {
    "cai": lambda buffer: interop.wrap(Cai(buffer, stream=idle().handle)),
    "capsule": lambda buffer: interop.wrap(buffer.__dlpack__(stream=1), stream=idle()),
    "dlpack": lambda buffer: interop.wrap(Dlpack(buffer)),
    "from_handle": lambda buffer: Buffer.from_handle(buffer.handle, SIZE, stream=idle()),
    "another thread": lambda buffer: on_new_thread(ALIASES["cai"], buffer),
    "twice removed": lambda buffer: ALIASES["capsule"](ALIASES["cai"](buffer)),
}


def ours():
    buffer = interop.empty(SIZE, "uint8", stream=idle())
    buffer.fill(0), cuda.sync()
    return buffer


@pytest.mark.control
def test_control_a_reader_that_knows_only_the_producer_sees_stale_bytes():
    array, writer, reader = raw(), interop.Stream(), interop.Stream()
    with sim.expecting("race"), Latch(writer):
        cuda.write(writer, array.memory.handle, 7)
        reader.wait(idle())
        seen = cuda.read(reader, array.memory.handle)
        cuda.sync(reader)
    cuda.sync()
    assert not seen.any()


@streams
@pytest.mark.parametrize("alias", ALIASES)
@pytest.mark.parametrize("make", [ours, lambda: interop.wrap(raw())], ids=["ours", "wrapped"])
@pytest.mark.parametrize("through", ["first", "second"])
def test_a_write_through_one_is_seen_through_the_other(kind, alias, make, through):
    first, writer, reader = make(), kind(), interop.Stream()
    second = ALIASES[alias](first)
    written, other = (first, second) if through == "first" else (second, first)
    with Latch(writer):
        write(written, writer, 7)
        seen = read(other, reader)
    cuda.sync()
    assert (seen == 7).all()


@streams
def test_a_write_counts_after_its_buffer_has_gone(kind):
    array, writer = raw(), kind()
    latch = Latch(writer, patience=0.1)
    write(interop.wrap(array), writer, 7)
    assert (np.array(interop.wrap(array)) == 7).all() and latch.timed_out


def test_wrap_orders_a_named_stream_after_other_buffers():
    array, writer, reader = raw(), interop.Stream(), interop.Stream()
    with Latch(writer):
        write(interop.wrap(array), writer, 7)
        seen = cuda.read(reader, interop.wrap(array, stream=reader).handle)
    cuda.sync()
    assert (seen == 7).all()


def test_slices_are_ordered_where_they_overlap_and_nowhere_else():
    array, (slow, fast, last) = raw(), (interop.Stream() for _ in range(3))
    whole, left, right = part(array, 0, SIZE), part(array, 0, HALF), part(array, HALF, SIZE)
    with Latch(slow):
        write(left, slow, 1)
        write(right, fast, 2)
        cuda.sync(fast)
        across, everything = read(part(array, HALF - 1, HALF + 1), last), read(whole, last)
    cuda.sync()
    assert across.tolist() == [1, 2] and everything.sum() == 3 * HALF


@streams
def test_a_finished_history_ties_nothing(kind):
    array, old, new = raw(), kind(), interop.Stream()
    with Latch(old):
        write(interop.wrap(array), old, 1)
    cuda.sync(), idle().sync(), cuda.sync(), idle().sync()
    with Latch(old):
        seen = read(interop.wrap(array), new)
        cuda.sync(new)
        assert seen.all()


def test_a_reused_address_starts_afresh():
    mr, home, old, new = interop.DeviceMemoryResource(), *(interop.Stream() for _ in range(3))
    with mr.allocate(SIZE, stream=home) as buffer:
        address = buffer.handle
        write(buffer, old, 1), cuda.sync()
    with Latch(old), mr.allocate(SIZE, stream=home) as buffer:
        assert buffer.handle == address
        write(buffer, new, 2), cuda.sync(new)


def test_every_address_of_grown_memory_has_the_one_history():
    mr = interop.VirtualMemoryResource(reserve=1)
    small = mr.allocate(SIZE, stream=idle())
    small.fill(0), ALIASES["cai"](small), cuda.sync()
    grown = mr.grow(small, 64 << 20)
    assert grown.handle != small.handle
    for written, other in (
        (ALIASES["cai"](small), ALIASES["cai"](grown.view(shape=SIZE))),
        (ALIASES["cai"](end := grown.view(offset=grown.size - SIZE)), end),
    ):
        with Latch(writer := interop.Stream()):
            write(written, writer, 7)
            seen = read(other, interop.Stream())
        cuda.sync()
        assert (seen == 7).all()


@streams
@pytest.mark.parametrize("how", ["dlpack", "cai"])
def test_a_writable_export_waits_for_readers(kind, how):
    buffer, reader, writer = ours(), kind(), interop.Stream()
    with Latch(reader):
        seen = read(ALIASES["cai"](buffer), reader)
        if how == "cai":
            cuda.write(buffer.__cuda_array_interface__["stream"], buffer.handle, 9)
        else:
            write(buffer, writer, 9)
    cuda.sync()
    assert not seen.any()


def test_a_read_only_export_does_not():
    buffer, slow, fast = ours(), interop.Stream(), interop.Stream()
    with Latch(slow):
        read(buffer, slow)
        buffer.view(readonly=True).__dlpack__(stream=fast.handle, max_version=(1, 0))
        cuda.sync(fast)


@streams
@pytest.mark.parametrize("given", ["array", "buffer", "no stream", "dlpack"])
def test_a_source_may_be_overwritten_as_soon_as_the_copy_returns(kind, given):
    if (kind, given) == (RawStream, "buffer"):
        given = "array"  # its handle may be dead by the time that a Buffer is copied
    own, copier, memory = kind(), interop.Stream(), ours()
    array = Cai(memory, stream=None if given == "no stream" else own.handle)
    source = {"buffer": interop.wrap, "dlpack": lambda _: Dlpack(memory)}.get(given, lambda a: a)
    target, blocks = interop.empty(SIZE, "u1", stream=copier), given in ("no stream", "dlpack")
    latch = Latch(copier, patience=0.2 if blocks else cuda.PATIENCE)
    target.copy_from(source(array))
    assert latch.timed_out == blocks
    cuda.write(own, memory.handle, 9)
    cuda.becomes_idle(own, 0.02), latch.open()
    assert not np.array(target).any()
    cuda.sync()


@streams
def test_a_target_may_be_read_as_soon_as_the_copy_returns(kind):
    own, copier, memory = kind(), interop.Stream(), ours()
    source = interop.empty(SIZE, "uint8", stream=copier)
    source.fill(5)
    with Latch(copier):
        source.copy_to(Cai(memory, stream=own.handle))
        seen = cuda.read(own, memory.handle)
        cuda.becomes_idle(own, 0.02)
    cuda.sync()
    assert (seen == 5).all()


def shares():
    return {s.library: (s.live, s.held) for s in interop.report().shares if s.place == "GPU 0"}


def test_the_report_counts_bytes_once():
    array, own, reader, before = raw(4 * SIZE), ours(), interop.Stream(), shares()
    kept = [part(array, 0, SIZE), part(array, 0, SIZE), part(array, HALF, 2 * SIZE)]
    kept.append(ALIASES["cai"](own))
    with Latch(reader):
        for _ in range(2):
            part(array, SIZE, 3 * SIZE).record_stream(reader)
        assert shares() == before | {"wrapped": (2 * SIZE, SIZE)}


def test_the_report_counts_host_bytes_once():
    def on_host():
        return sum(s.live for s in interop.report().shares if s.place == "host")

    before, array = on_host(), np.zeros(100, "u1")
    own = interop.HostMemoryResource().allocate(80)
    kept = [interop.wrap(each) for each in (array, array[20:], own.to_numpy(), np.from_dlpack(own))]
    assert kept and on_host() - before == 180


def test_many_ranges_each_find_their_own():
    array, rng = raw(1 << 16), np.random.default_rng(0)
    ranges = [(start, start + rng.integers(1, 40)) for start in rng.integers(0, 65000, 3000)]
    buffers = {number: part(array, *limits) for number, limits in enumerate(ranges)}
    for number in rng.permutation(3000)[:2000]:
        del buffers[number]
    cuda.sync()
    covered = {byte for number in buffers for byte in range(*ranges[number])}
    assert shares()["wrapped"] == (len(covered), 0)


@pytest.mark.parametrize("odd_one", [0, 150, 299])
def test_one_writer_among_many_overlapping_views_is_found_and_then_forgotten(odd_one):
    writer, reader = cuda.independent_streams()
    whole = interop.zeros(SIZE, "uint8")
    cuda.sync()

    def view(start):
        return interop.wrap(Cai(whole[start : start + 1000], stream=1))

    views = [view(start) for start in range(300)]
    views[7].__dlpack__(stream=reader.handle)
    views[odd_one].record_stream(writer)
    Latch(writer, patience=0.1)
    cuda.write(writer, whole.handle + 500, 7, 8)
    with view(400).use(reader) as pointer:
        seen = cuda.read(reader, pointer + 100, 8)
    cuda.sync()
    assert (seen == 7).all()
    del views[odd_one]
    interop.drain()
    with Latch(writer), view(400).use(reader):
        reader.sync()
