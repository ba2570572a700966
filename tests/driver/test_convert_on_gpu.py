"""convert() and prefetch() to and from a GPU, with Buffers."""

import gc
import itertools
import threading
import time

import numpy
import pandas
import pytest
from hypothesis import given, settings
from support import conversions, cuda, sim
from support.cuda import SIZE, Latch
from support.threads import eventually

import interop
from interop import convert, prefetch
from interop._convert import libraries, prefetching
from interop._convert.wish import Wish

SIDES = ["numpy cpu", "interop cpu", "interop cuda"]


@pytest.mark.parametrize("target", SIDES)
@pytest.mark.parametrize("source", SIDES)
@settings(max_examples=40, deadline=None, derandomize=True)
@given(conversions.cases())
def test_every_pair_in_any_layout_and_dtype(source, target, case):
    whole, view, dtype, copy = case
    is_on_gpu_alone = source == target == "interop cuda"  # where only a library can cast
    conversions.check(source, target, (whole, view, None if is_on_gpu_alone else dtype, copy))


@pytest.fixture
def tracker():
    mr = interop.TrackingResource(interop.DeviceMemoryResource())
    interop.install(mr, libraries=[])
    yield mr
    interop.uninstall()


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


def test_small_arrays_go_up_together():
    dtypes = itertools.cycle(["bool", "float16", "int64", "complex64"])
    arrays = [
        numpy.full((n % 7 + 1, 3), n, dtype) for n, dtype in zip(range(200), dtypes, strict=False)
    ]
    arrays += [numpy.array(5.0), numpy.ones((3, 4)).T, numpy.ones(0), numpy.ones(1 << 14)]
    results = convert(arrays, "interop", device="cuda")
    for result, array in zip(results, arrays, strict=True):
        numpy.testing.assert_array_equal(numpy.array(result), array, strict=True)
    starts = numpy.array([each.handle for each in results[:200]])
    assert set(numpy.diff(starts)) == {256}


def test_a_pack_is_at_most_a_mebibyte(tracker):
    arrays = [numpy.full(1 << 16, n, "uint8") for n in range(40)]
    results = convert(arrays, "interop", device="cuda")
    assert [numpy.array(each)[-1] for each in results] == list(range(40))
    kept = results[0]
    del results
    interop.drain()
    assert tracker.live_bytes == 1 << 20 and kept


def test_a_failure_leaves_no_memory_behind(tracker):
    with pytest.raises(TypeError, match=r"data\[1\]") as raised:
        convert([numpy.ones(1 << 16), numpy.array([None])], "interop", device="cuda")
    interop.drain()
    assert not tracker.live_bytes and raised.value


def reusing(count, made=None, size=1 << 17, array=None):
    """It refills one array, and one dictionary."""
    batch = {"x": numpy.empty(size, "uint8") if array is None else array}
    for number in range(count):
        batch["x"][:], batch["number"] = number, number
        if made is not None:
            made.append(number)
        yield batch


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("is_pinned", [False, True])
def test_prefetch_gives_each_batch_though_its_source_reuses_it(is_pinned, device):
    source = reusing(6, array=cuda.pinned().take(SIZE) if is_pinned else None)
    batches = list(prefetch(source, "interop", device=device, dtype="int16"))
    assert [(numpy.array(each["x"])[-1], each["number"]) for each in batches] == [
        (number, number) for number in range(6)
    ]
    assert {(each["x"].device_id, each["x"].dtype.name) for each in batches} == {
        (None if device else 0, "int16")
    }


@pytest.mark.parametrize("depth", [1, 3])
def test_prefetch_is_as_far_ahead_as_its_depth_and_no_further(depth, tracker):
    made = []
    for batch in prefetch(reusing(8, made), "interop", depth=depth):
        ahead = min(8, batch["number"] + 1 + depth)
        assert eventually(lambda ahead=ahead: len(made) >= ahead)
        time.sleep(0.01)
        interop.drain()
        assert len(made) == ahead and tracker.live_bytes <= (1 + depth) << 17


def test_prefetch_uploads_while_the_consumers_stream_is_busy():
    made, stream = [], interop.Stream()
    batches = prefetch(reusing(4, made), "interop")
    kept = [next(batches)]
    with Latch(stream):
        with kept[0]["x"].use(stream) as pointer:
            seen = cuda.read(stream, pointer)
        kept += batches
    cuda.sync()
    assert len(kept) == 4 and seen[0] == 0


@pytest.mark.parametrize("count", [1, 2], ids=["alone", "packed"])
def test_a_consumer_waits_for_its_batch_and_not_for_the_next(count):
    stream, consumer = cuda.independent_streams()
    wish, batch = Wish(libraries.named("interop"), place=0), numpy.ones((count, SIZE), "uint8")
    uploaded = prefetching._upload([*batch], wish, stream)
    with Latch(stream):
        with uploaded.arrays[-1].use(consumer) as pointer:
            seen = cuda.read(consumer, pointer)
        cuda.sync(consumer)
    assert seen[0] == 1


def test_a_dropped_batch_is_not_reused_under_its_consumer():
    stream, seen = interop.Stream(), []
    Latch(stream, patience=0.2)
    for batch in prefetch(reusing(8), "interop"):
        with batch["x"].use(stream) as pointer:
            seen.append(cuda.read(stream, pointer))
    cuda.sync()
    assert [each[0] for each in seen] == list(range(8))


def workers():
    return [each for each in threading.enumerate() if each.name == "interop.prefetch"]


def test_leaving_the_loop_frees_everything(tracker):
    gc.disable()
    try:
        for _ in prefetch(reusing(10**9), "interop"):
            break
        del _
        interop.drain()
        assert not workers() and not tracker.live_bytes
    finally:
        gc.enable()


def test_errors_reach_the_consumer_in_their_turn():
    def failing():
        yield from reusing(2)
        raise KeyError("the source's own")

    numbers = []
    with pytest.raises(KeyError, match="the source's own"):
        numbers.extend(batch["number"] for batch in prefetch(failing(), "interop"))
    assert numbers == [0, 1] and not workers()
    with pytest.raises(TypeError, match=r'cannot convert batch\["mask"\]\[0\]: .*Python objects'):
        next(prefetch([{"mask": [numpy.array([None])]}], "interop"))


def test_it_can_be_looped_over_again_like_its_source():
    loader = prefetch([numpy.ones(2), "text", None], "numpy")
    assert len(loader) == 3 and [len(list(loader)) for _ in "ab"] == [3, 3]
    assert next(loader).tolist() == [1, 1] and list(loader) == ["text", None]
    next(loader), loader.close()
    assert not workers()


def test_bad_arguments_to_prefetch_are_refused_at_once():
    with pytest.raises(TypeError, match="batches must be iterable"):
        prefetch(3, "numpy")
    with pytest.raises(ValueError, match="at least 1"):
        prefetch([], "numpy", depth=0)
    with pytest.raises(ValueError, match="no installed library"):
        prefetch([], "nowhere")


def test_small_tensors_go_up_together_too():
    torch = pytest.importorskip("torch")
    odd = [torch.ones(2, requires_grad=True), torch.ones(2, dtype=torch.bfloat16)]
    results = convert([torch.ones(2), torch.ones(2), *odd], "interop", device="cuda")
    assert [numpy.array(each).tolist() for each in results] == [[1, 1]] * 4
    assert results[1].handle == results[0].handle + 256


def test_prefetch_uploads_what_only_numpy_can_read():
    (batch,) = prefetch([[pandas.Series([1.0, 2.0])]], "interop")
    assert not batch[0].is_host_accessible and numpy.array(batch[0]).tolist() == [1, 2]


def test_prefetch_leaves_a_copy_of_a_subclass_for_torch_to_upload():
    torch = pytest.importorskip("torch")
    boxes = torch.ones(2).as_subclass(type("Boxes", (torch.Tensor,), {}))
    wish = Wish(libraries.named("torch"), place=0)
    kept, plain = prefetching._upload([boxes, torch.ones(2)], wish, interop.Stream(0)).arrays
    boxes.zero_()
    assert type(kept) is type(boxes) and kept.tolist() == [1, 1]
    assert not plain.is_host_accessible


def test_a_data_loaders_pinned_tensors_are_taken_as_written(monkeypatch):
    torch = pytest.importorskip("torch")
    pinned = torch.from_numpy(cuda.pinned().take(SIZE)).view(torch.bfloat16)[:6].view(2, 3).T
    pinned[:] = torch.arange(6).view(3, 2)
    if torch.cuda.is_available():
        torch.cuda.init()  # as a DataLoader's pinning does. Until then is_pinned() is always false
    else:
        monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: tensor is pinned)

    loader, reader_for = torch.utils.data.DataLoader, libraries.named("torch").rules.reader_for
    own = type("Own", (loader,), {"__iter__": lambda _: iter([])})
    assert not any(map(reader_for, (loader([], collate_fn=list), own([]), pinned)))
    read = reader_for(loader([], collate_fn=list, num_workers=1))
    stream = cuda.independent(interop.Stream, 1)
    assert read(plain := torch.ones(2), stream) is plain
    wish = Wish(libraries.named("interop"), place=0)
    with Latch(1):
        (uploaded,) = prefetching._upload([pinned], wish, stream, read).arrays
    assert numpy.array(uploaded).tolist() == pinned.tolist()
    assert [numpy.array(each).tolist() for each in prefetch(loader(plain, 2), "interop")] == [
        [1, 1]
    ]
