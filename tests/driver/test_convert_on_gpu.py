"""convert() to and from a GPU, with Buffers."""

import itertools

import numpy
import pytest
from hypothesis import given, settings
from support import conversions, cuda, sim
from support.cuda import SIZE, Latch
from support.resources import Cai

import interop
from interop import convert

SIDES = ["numpy cpu", "interop cpu", "interop cuda"]


@pytest.mark.parametrize("target", SIDES)
@pytest.mark.parametrize("source", SIDES)
@settings(max_examples=40, deadline=None, derandomize=True)
@given(conversions.cases())
def test_every_pair_in_any_layout_and_dtype(source, target, case):
    whole, view, dtype, copy = case
    is_on_gpu_alone = source == target == "interop cuda"  # where only a library can cast
    conversions.check(source, target, (whole, view, None if is_on_gpu_alone else dtype, copy))


@pytest.mark.sim
def test_a_cast_between_gpu_arrays_never_goes_through_the_host():
    with pytest.raises(BufferError, match="no library here casts uint8 to float32 on the GPU"):
        convert(interop.zeros(4, "uint8"), "interop", dtype="float32")


def test_a_narrower_type_is_cast_before_its_upload(tracker):
    result = convert(numpy.ones(1024), "interop", device="cuda", dtype="float16")
    assert (tracker.peak_bytes, numpy.array(result).sum()) == (2048, 1024)


def test_data_stays_where_the_library_can_have_it():
    on_gpu = interop.zeros(4, "uint8")
    assert convert(on_gpu, "interop") is on_gpu
    assert convert(numpy.ones(4), "interop").device_id is None
    assert convert(numpy.ones(4), on_gpu).device_id == 0
    assert convert(on_gpu, "numpy").tolist() == [0] * 4
    for mr in (interop.PinnedMemoryResource(), interop.ManagedMemoryResource()):
        shared = interop.zeros(4, "uint8", mr=mr)
        assert convert(shared, "numpy", copy=False).ctypes.data == shared.handle


@pytest.mark.sim
def test_a_move_between_gpus():
    there = convert(interop.zeros(4, "uint8"), "interop", device="cuda:1")
    assert there.device_id == 1 and convert(there, "interop", device=0).device_id == 0


def test_a_move_keeps_the_order_of_the_axes():
    array = numpy.ones((2, 3, 4), "float32").transpose(2, 0, 1)
    there = convert(array, "interop", device="cuda")
    assert there.strides == array.strides == convert(there, "numpy").strides


@pytest.mark.parametrize("is_ours", [True, pytest.param(False, marks=pytest.mark.control)])
def test_the_result_is_ready_on_the_stream_that_is_named(is_ours):
    writer, reader = cuda.independent_streams()
    buffer = interop.zeros(SIZE, "uint8", stream=writer)
    address = buffer.handle
    cuda.sync()
    with Latch(writer):
        buffer.fill(1)
        result = convert({"x": buffer}, "interop", stream=reader) if is_ours else None
        seen = cuda.read(reader, address)
        cuda.becomes_idle(reader, 0.1)
    cuda.sync()
    assert seen[0] == is_ours
    assert is_ours or not sim.library or "race" in sim.take_violations()
    del result


def test_a_pinned_array_may_be_refilled_at_once():
    stream, pinned = interop.Stream(), cuda.pinned().take(SIZE)
    pinned[:] = 1
    Latch(stream, patience=0.1)
    result = convert(pinned, "interop", device="cuda", stream=stream)
    pinned[:] = 7
    assert numpy.array(result)[0] == 1


def test_repeated_uploads_are_as_the_first():
    array = numpy.arange(6.0).reshape(2, 3)
    for each in [array, array, array.T, array[::-1], array.astype(">f4"), array[:0]]:
        result = convert(each, "interop", device="cuda")
        assert not result.is_host_accessible and numpy.array(result).tolist() == each.tolist()
    with pytest.raises(TypeError, match="cannot convert data: it holds Python objects"):
        convert(numpy.array([None]), "interop", device="cuda")
    (pinned := cuda.pinned().take(SIZE))[:] = 1
    Latch(1, patience=0.1)
    result = convert(pinned, "interop", device="cuda")
    pinned[:] = 7
    assert numpy.array(result)[0] == 1


@pytest.mark.sim
def test_repeated_uploads_follow_the_current_gpu():
    def places():
        return [convert(numpy.ones(2), "interop", device=it).device_id for it in ("cuda", "cuda:0")]

    assert places() == places() == [0, 0]
    cuda.call("cuCtxPushCurrent", cuda.call("cuDevicePrimaryCtxRetain", 1))
    try:
        assert places() == [1, 0]
    finally:
        cuda.call("cuCtxPopCurrent")


@pytest.mark.parametrize("scale", [1, 40_000], ids=["small", "staged together"])
def test_many_arrays_go_up_and_come_down_each_in_a_block_of_its_own(scale, tracker):
    dtypes = itertools.cycle(["bool", "float16", "int64", "complex64"])
    arrays = [
        (numpy.arange((n % 7 + 1) * 3 * scale + 3) % 50 + n).astype(dtype).reshape(-1, 3)
        for n, dtype in zip(range(12), dtypes, strict=False)
    ]
    arrays += [numpy.array(5.0), arrays[2].T, arrays[3][::-2], arrays[6][:, 1], numpy.ones(0)]
    arrays += [numpy.broadcast_to(numpy.arange(3), (5, 3)), cuda.pinned().take(SIZE)]
    there = convert(arrays, "interop", device="cuda")
    for result, array in zip(convert(there, "numpy"), arrays, strict=True):
        numpy.testing.assert_array_equal(result, array, strict=True)
    kept = there[0]
    del there
    interop.drain()
    assert tracker.live_bytes == kept.nbytes


@pytest.mark.parametrize("layout", [lambda x: x, lambda x: x[::2]], ids=["compact", "strided"])
@pytest.mark.parametrize("wrapped", [lambda x: x, interop.wrap], ids=["array", "Buffer"])
def test_a_copy_has_read_its_pinned_source(layout, wrapped):
    pinned = cuda.pinned().take(SIZE)
    pinned[:], source = 1, wrapped(layout(pinned))
    Latch(1, patience=0.1)
    result = convert(source, "interop", device="cuda")
    pinned[:] = 7
    assert numpy.array(result).max() == 1


@pytest.mark.parametrize("kind", [interop.Stream, cuda.RawStream])
def test_a_copy_is_ordered_before_its_sources_next_use(kind):
    reader = interop.Stream()
    own, block = cuda.independent(kind, reader), interop.zeros(SIZE, "uint8")
    source = Cai(block, stream=cuda.handle_of(own))
    cuda.sync()
    Latch(reader, patience=0.1)
    result = convert(source, "interop", copy=True, stream=reader)
    cuda.write(own, block.handle, 7)
    assert not numpy.array(result).any()
    cuda.sync()


def test_a_failure_leaves_no_memory_behind(tracker):
    with pytest.raises(BufferError, match=r"data\[1\]") as raised:
        convert([numpy.ones(1 << 16), numpy.ma.array([1])], "interop", device="cuda")
    interop.drain()
    assert not tracker.live_bytes and raised.value


def test_host_data_for_torch_or_jax_is_on_the_host_whatever_its_kind():
    pytest.importorskip("torch"), pytest.importorskip("jax")
    for mr in (interop.PinnedMemoryResource(), interop.ManagedMemoryResource()):
        source = interop.zeros(64, "uint8", mr=mr)
        tensor = convert(source, "torch", device="cpu")
        assert tensor.is_cpu and tensor.data_ptr() == source.handle
        assert convert(source, "jax", device="cpu").device.platform == "cpu"


def test_a_download_is_an_ordinary_tensor():
    pytest.importorskip("torch")
    values = numpy.arange(24.0).reshape(2, 3, 4).transpose(2, 0, 1)
    tensor = convert(convert(values, "interop", device="cuda"), "torch", device="cpu")
    assert tensor.tolist() == values.tolist() and tensor.stride() == (1, 12, 4)
    assert tensor.untyped_storage().resizable()


@pytest.mark.parametrize("count", [3, 161, 400])
def test_many_small_arrays_move_in_a_few_launches(count):
    sizes = [0, 1, 15, 16, 17, 4097, 16384, 16400, 70001]
    arrays = [numpy.arange(n, n + sizes[(n + 1) % 9]).astype("uint8") for n in range(count)]
    on_gpu = convert(arrays, "interop", device="cuda")
    on_gpu.append(on_gpu[1][1:]), arrays.append(arrays[1][1:])  # it is not aligned
    before = sim.library and sim.count("kernel runs")
    copies = convert(on_gpu, "interop", copy=True)
    assert all(numpy.array_equal(numpy.array(x), y) for x, y in zip(copies, arrays, strict=True))
    assert not sim.library or sim.count("kernel runs") - before == {3: 1, 161: 1, 400: 3}[count]
