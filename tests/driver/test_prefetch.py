"""prefetch() gives what the plain loop does. These use Buffers, and so need no GPU library."""

import gc
import itertools
import pickle
import random
import threading
import weakref

import numpy
import pandas
import pytest
from support import cuda, process
from support.cuda import Latch
from support.threads import eventually

import interop
from interop import prefetch

LARGE = 2 << 20
sizes = pytest.mark.parametrize("size", [16, LARGE], ids=["small", "large"])


def reusing(count, made=None, size=LARGE, array=None):
    """It refills one array, and one dictionary."""
    batch = {"x": numpy.empty(size, "uint8") if array is None else array}
    for number in range(count):
        batch["x"][:], batch["number"] = number, number
        if made is not None:
            made.append(number)
        yield batch


def numbers(batches):
    seen = [(int(numpy.array(each["x"])[-1]), each["number"]) for each in batches]
    assert all(value == number for value, number in seen)
    return [number for _, number in seen]


@sizes
@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("dtype", [None, "int16"])
@pytest.mark.parametrize("is_pinned", [False, True])
def test_each_batch_arrives_though_its_source_reuses_it(is_pinned, dtype, device, size):
    array = cuda.pinned().take(size) if is_pinned else None
    batches = list(prefetch(reusing(5, None, size, array), "interop", device=device, dtype=dtype))
    assert numbers(batches) == list(range(5))
    assert {(each["x"].device_id, each["x"].dtype.name) for each in batches} == {
        (None if device else 0, dtype or "uint8")
    }


@pytest.mark.parametrize("depth", [1, 3])
def test_it_is_as_far_ahead_as_its_depth_and_no_further(depth, tracker):
    made = []
    for batch in prefetch(reusing(8, made), "interop", depth=depth):
        assert len(made) == min(8, batch["number"] + 1 + depth)
    assert tracker.peak_bytes <= (depth + 2) * LARGE


def test_it_uploads_while_the_consumers_stream_is_busy():
    stream, batches = interop.Stream(), prefetch(reusing(4), "interop")
    kept = [next(batches)]
    with Latch(stream):
        with kept[0]["x"].use(stream) as pointer:
            seen = cuda.read(stream, pointer)
        kept += batches
    cuda.sync()
    assert len(kept) == 4 and seen[0] == 0


@sizes
def test_a_dropped_batch_is_not_reused_under_its_consumer(size):
    stream, seen = interop.Stream(), []
    Latch(stream, patience=0.2)
    for batch in prefetch(reusing(8, size=size), "interop"):
        with batch["x"].use(stream) as pointer:
            seen.append(cuda.read(stream, pointer, 16))
    cuda.sync()
    assert [each[0] for each in seen] == list(range(8))


def test_leaving_the_loop_frees_everything(tracker):
    gc.disable()
    try:
        for _ in prefetch(reusing(10**9), "interop"):
            break
        del _
        assert eventually(lambda: not tracker.live_bytes)
        assert eventually(lambda: "interop.prefetch" not in [t.name for t in threading.enumerate()])
    finally:
        gc.enable()


def test_an_object_that_prefetches_its_own_generator_is_freed():
    class Feeder:
        def read(self):
            yield from reusing(10**9)

    feeder = Feeder()
    feeder.batches = prefetch(feeder.read(), "interop")
    next(feeder.batches)
    alive = weakref.ref(feeder)
    del feeder
    assert eventually(lambda: alive() is None, gc.collect)


@pytest.mark.children
def test_a_program_may_end_in_the_middle_of_a_loop():
    process.run(f"""
        import numpy, interop
        batches = iter(interop.prefetch([numpy.ones({8 * LARGE}, "uint8")] * 9, "interop"))
        next(batches)
    """)


@sizes
def test_errors_reach_the_consumer_in_their_turn(size):
    def failing():
        yield from reusing(2, size=size)
        yield {"mask": [numpy.ma.array([1])]}
        yield from reusing(1, size=size)
        raise KeyError("the source's own")

    batches = prefetch(failing(), "interop")
    assert numbers(itertools.islice(batches, 2)) == [0, 1]
    with pytest.raises(BufferError, match=r'cannot convert batch\["mask"\]\[0\]: .*mask'):
        next(batches)
    assert numbers([next(batches)]) == [0]
    with pytest.raises(KeyError, match="the source's own"):
        next(batches)


def test_ctrl_c_in_a_read_ahead_loses_no_batch():
    class Interrupted:
        source, reads = reusing(6), 0

        def __iter__(self):
            return self

        def __next__(self):
            self.reads += 1
            if self.reads == 4:
                raise KeyboardInterrupt
            return next(self.source)

    batches, seen = prefetch(Interrupted(), "interop"), []
    with pytest.raises(KeyboardInterrupt):
        seen.extend(batches)
    assert numbers([*seen, *batches]) == list(range(6))


def test_it_can_be_looped_over_again_like_its_source():
    loader = prefetch([numpy.ones(2), "text", None], "numpy")
    assert len(loader) == 3 and [len(list(loader)) for _ in "ab"] == [3, 3]
    assert next(loader).tolist() == [1, 1] and list(loader) == ["text", None]
    assert [next(loader, "over") for _ in range(5)][3:] == ["over"] * 2
    assert len(list(loader)) == len(list(pickle.loads(pickle.dumps(loader)))) == 3
    next(loader), loader.close()
    assert len(list(loader)) == 3


def test_what_was_read_ahead_of_an_iterator_waits_for_the_next_loop():
    batches = prefetch(reusing(9, made := []), "interop")
    assert numbers(itertools.islice(batches, 3)) == [0, 1, 2] and len(made) == 5
    assert numbers(itertools.islice(batches, 3)) + numbers(batches) == list(range(3, 9))


class Stream:
    """Each loop goes on where the last was left."""

    def __init__(self, source):
        self.source = source

    def __iter__(self):
        for batch in self.source:  # noqa: UP028 - `yield from` would close it
            yield batch


@pytest.mark.parametrize(
    "view", [lambda it: it, Stream, lambda it: (each for each in it), lambda it: map(dict, it)]
)
def test_an_iterator_that_the_program_has_too_is_not_read_ahead(view):
    source = reusing(6)
    assert numbers(itertools.islice(prefetch(view(source), "interop"), 2)) == [0, 1]
    assert numbers(source) == [2, 3, 4, 5]


def test_a_source_with_a_state_is_not_read_ahead():
    class Resumable(list):
        position = 0

        def __iter__(self):
            for self.position in range(1, 9):
                yield numpy.ones(LARGE, "uint8")

        def state_dict(self):
            return {"position": self.position}

    batches = prefetch(Resumable(), "interop")
    assert [batches.state_dict()["position"] for _ in batches] == list(range(1, 9))


@pytest.mark.parametrize("draw", [random.random, numpy.random.rand])
def test_a_source_and_a_step_draw_the_numbers_of_a_plain_loop(draw):
    def run(around):
        random.seed(0), numpy.random.seed(0)
        batches = around((numpy.ones(LARGE, "uint8"), draw()) for _ in range(6))
        return [(number, draw()) for _, number in batches]

    assert run(lambda source: prefetch(source, "interop")) == run(iter)


def test_the_source_runs_on_the_callers_thread():
    source = ((numpy.ones(LARGE, "uint8"), threading.get_ident()) for _ in range(4))
    assert {thread for _, thread in prefetch(source, "interop")} == {threading.get_ident()}


def test_bad_arguments_are_refused_at_once():
    with pytest.raises(TypeError, match="batches must be iterable"):
        prefetch(3, "numpy")
    with pytest.raises(ValueError, match="at least 1"):
        prefetch([], "numpy", depth=0)
    with pytest.raises(ValueError, match="no installed library"):
        prefetch([], "nowhere")


@sizes
def test_a_batch_of_every_kind(size):
    on_gpu, names = interop.zeros(4, "uint8"), numpy.array(["a"], object)
    batch = [numpy.ones(size, "uint8"), pandas.Series([1.0, 2.0]), on_gpu, names, "text"]
    for _, series, buffer, copied, text in prefetch([batch] * 3, "interop"):
        assert not series.is_host_accessible and numpy.array(series).tolist() == [1, 2]
        assert buffer.handle != on_gpu.handle and copied is not names and text == "text"


class Noisy:
    """Each item shows how many its worker has made."""

    def __len__(self):
        return 12

    def __getitem__(self, index):
        import torch

        return torch.zeros(LARGE // 2, dtype=torch.uint8), index, torch.rand(())


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded", "ignore:.*os.fork")
@pytest.mark.parametrize("generator", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 1, "prefetch_factor": 1},
        {"num_workers": 2, "persistent_workers": True},
    ],
    ids=["alone", "one worker", "persistent"],
)
def test_a_data_loader_gives_the_same_batches_over_epochs_and_after_a_break(options, generator):
    torch = pytest.importorskip("torch")

    def run(around):
        torch.manual_seed(0)
        own = torch.Generator().manual_seed(1) if generator else None
        loader = around(torch.utils.data.DataLoader(Noisy(), 2, True, generator=own, **options))
        seen = []
        for count in (None, 2, 5, 6, None):
            for batch in itertools.islice(loader, count):
                seen.append([interop.convert(each, "numpy").tolist() for each in batch[1:]])
        return seen

    assert run(lambda loader: prefetch(loader, "interop")) == run(lambda loader: loader)


def test_a_data_loader_stays_one():
    torch = pytest.importorskip("torch")
    loader = torch.utils.data.DataLoader(numpy.ones((6, 2), "uint8"), 3)
    ours = prefetch(loader, "torch", device="cpu", dtype="float32")
    assert isinstance(ours, type(loader)) and ours.sampler is loader.sampler and len(ours) == 2
    rebuilt = type(ours)(ours.dataset, 2, collate_fn=ours.collate_fn)
    foreign = type(loader)(ours.dataset, 2, collate_fn=ours.collate_fn)
    for each in (ours, rebuilt, foreign, pickle.loads(pickle.dumps(ours))):
        assert {batch.dtype for batch in each} == {torch.float32}
    assert next(iter(loader)).dtype == torch.uint8 and type(loader) is torch.utils.data.DataLoader
    with pytest.raises(TypeError, match="Put prefetch.. around the loader that it gives back"):
        prefetch(loader, "interop").collate_fn([1])


def test_a_data_loaders_pinned_tensors_are_taken_as_written(monkeypatch):
    torch = pytest.importorskip("torch")
    pinned = torch.from_numpy(cuda.pinned().take(2 * LARGE)).view(torch.bfloat16).view(2, -1).T
    pinned[:] = 3
    if torch.cuda.is_available():
        torch.cuda.init()  # as a DataLoader's pinning does. Until then is_pinned() is always false
    else:
        monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: tensor is pinned)
    monkeypatch.setattr(torch.utils.data, "default_collate", lambda _: pinned)
    loader = torch.utils.data.DataLoader([0], collate_fn=torch.utils.data.default_collate)
    list(prefetch(loader, "interop"))
    with Latch(1):
        (uploaded,) = prefetch(loader, "interop")
    assert (numpy.array(uploaded) == 3).all()


def test_a_break_leaves_a_datasets_own_generator_where_a_plain_loop_does(torch):
    class Noisy:
        def __init__(self):
            self.generator = numpy.random.default_rng(0)

        def __len__(self):
            return 8

        def __getitem__(self, _):
            return numpy.full(LARGE, self.generator.integers(256), "uint8")

    def epochs(around):
        loader = around(torch.utils.data.DataLoader(Noisy()))
        return [
            numpy.asarray(interop.convert(batch, "numpy"))[0, 0]
            for _ in range(2)
            for _, batch in zip(range(4), loader, strict=False)
        ]

    assert epochs(lambda loader: prefetch(loader, "interop")) == epochs(lambda loader: loader)
