"""A DataLoader's workers send their batches through a ring, and nothing shows but the speed."""

import gc
import itertools
import multiprocessing
import os
from pathlib import Path

import numpy
import pytest
from support import checking, process
from support.cuda import Latch
from support.threads import eventually

import interop
from interop import prefetch
from interop._convert.nesting import Nest
from interop.sharing import ring, worker_ring
from interop.sharing.worker_ring import WorkerRing

torch = pytest.importorskip("torch")
from support import loading  # noqa: E402
from torch.utils.data import DataLoader  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "ignore:This process .* is multi-threaded", "ignore:.*os.fork", "ignore:This DataLoader will"
)
LARGE = 1 << 19  # elements, for a batch that is read ahead


@pytest.fixture
def rings(monkeypatch):
    """Counts the batches that came through a ring, and those of them that were pinned."""
    counts, receive = {"batches": 0, "pinned": 0}, WorkerRing.receive

    def counting(self, number):
        received = receive(self, number)
        counts["batches"] += 1
        counts["pinned"] += self.pinned_batch_at(received[0].ctypes.data) is not None
        return received

    monkeypatch.setattr(WorkerRing, "receive", counting)
    return counts


def nothing_is_left():
    descriptors = [f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd")]
    files = " ".join(os.path.realpath(each) for each in descriptors)
    return "interop-ring" not in files + Path("/proc/self/maps").read_text()


@pytest.fixture(autouse=True)
def leaves_nothing():
    yield
    assert eventually(nothing_is_left, gc.collect)


def described(batch):
    nest = Nest(batch, "batch")
    forms = [
        (str(each.dtype), each.shape, each.strides if each.size > 1 else None, each.tobytes())
        for each in nest.arrays
    ]
    return repr(nest.rebuilt(forms))


def epochs(loader, is_ours, counts=(None, 3, None), **options):
    torch.manual_seed(0)
    seen = []
    for count in counts:
        batches = (
            prefetch(loader, "interop", **options)
            if is_ours
            else (interop.convert(each, "interop", copy=True, **options) for each in loader)
        )
        seen += map(described, itertools.islice(batches, count))
    return seen, torch.rand(()).item()


LOADERS = {
    "shuffled": lambda: DataLoader(loading.Mixed(50), 2, True, num_workers=2),
    "persistent": lambda: DataLoader(loading.Mixed(50), 2, num_workers=2, persistent_workers=True),
    "iterable": lambda: DataLoader(loading.Streamed(), 2, num_workers=2),
    "no batch size": lambda: DataLoader(loading.Mixed(30), None, num_workers=1),
    "NumPy arrays": lambda: DataLoader(loading.Mixed(30), 2, num_workers=1, collate_fn=tuple),
    "sizes vary": lambda: DataLoader(
        loading.Numbered(80, LARGE, seed=1), 2, num_workers=2, collate_fn=torch.cat
    ),
    "a collate_fn keeps a batch": lambda: DataLoader(
        loading.Numbered(60), 2, num_workers=1, collate_fn=loading.MixesWithTheFirst()
    ),
}
if torch.cuda.is_available():
    LOADERS["pinned"] = lambda: DataLoader(loading.Mixed(60), 2, num_workers=2, pin_memory=True)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", LOADERS)
def test_the_batches_are_the_stock_loaders(name, device, rings):
    expected = epochs(LOADERS[name](), False, device=device)
    assert not rings["batches"]
    assert epochs(LOADERS[name](), True, device=device) == expected
    assert rings["batches"] >= len(expected[0]) // 2
    assert name == "iterable" or bool(rings["pinned"]) == (device == "cuda")


@pytest.mark.children
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_that_are_not_forked(method, rings):
    context = multiprocessing.get_context(method)
    loader = DataLoader(loading.Numbered(20), None, num_workers=1, multiprocessing_context=context)
    assert [numpy.array(each)[-1] for each in prefetch(loader, "interop")] == list(range(20))
    assert rings["batches"] > 10


def test_the_loader_of_torch_geometric(rings):
    geometric = pytest.importorskip("torch_geometric")
    graphs = [
        geometric.data.Data(torch.rand(n, 3), torch.randint(n, (2, 2 * n))) for n in range(2, 42)
    ]
    loader = geometric.loader.DataLoader(graphs, 2, num_workers=1)
    for ours, theirs in zip(list(prefetch(loader, "torch")), loader, strict=True):
        assert type(ours) is type(theirs) and ours.num_graphs == 2
        assert all(ours[key].cpu().equal(value) for key, value in theirs)
    assert rings["batches"] > 10


def test_a_collator_of_transformers(rings):
    transformers = pytest.importorskip("transformers")
    rows = [{"input_ids": list(range(n)), "labels": list(range(n))} for n in range(1, 41)]
    loader = DataLoader(
        rows, 2, num_workers=1, collate_fn=transformers.DataCollatorWithFlattening()
    )
    for ours, theirs in zip(list(prefetch(loader, "torch")), loader, strict=True):
        assert type(ours) is type(theirs) and ours.keys() == theirs.keys()
        assert all(ours[key].cpu().equal(value) for key, value in theirs.items())
    assert rings["batches"] > 10


def test_a_rule_that_a_collate_fn_sets_for_tensors_lasts():
    def collate(samples):
        if not samples[0][0]:
            rules = torch.utils.data._utils.collate.default_collate_fn_map
            rules[torch.Tensor] = lambda tensors, **_: torch.cat(tensors)
        return torch.utils.data.default_collate(samples)

    loader = DataLoader(loading.Numbered(6, 4), 2, num_workers=1, collate_fn=collate)
    assert [each.shape for each in prefetch(loader, "interop")] == [(8,)] * 3


def test_batches_out_of_order(rings):
    loader = DataLoader(loading.Numbered(60), None, num_workers=2, in_order=False)
    assert sorted(numpy.array(each)[0] for each in prefetch(loader, "interop")) == list(range(60))
    assert rings["pinned"]


@pytest.mark.parametrize("size", [64, LARGE], ids=["small", "large"])
def test_a_list_of_batches_does_not_starve_the_ring(size, rings):
    batches = list(prefetch(DataLoader(loading.Numbered(40, size), None, num_workers=1), "interop"))
    assert [set(numpy.array(each)[:: size // 8]) for each in batches] == [{n} for n in range(40)]
    assert rings["batches"] > 20


def read_behind_a_latch():
    """The first uploads of pinned slots are held up, while the worker wants to go on."""
    loader = DataLoader(loading.Numbered(60, 1 << 15), None, num_workers=1)
    batches = iter(prefetch(loader, "interop"))
    kept = [*itertools.islice(batches, 30)]
    Latch(1, patience=0.5)
    kept += batches
    return [int(numpy.array(each)[0]) for each in kept]


def test_a_slot_is_not_reused_before_the_gpu_has_read_it(rings):
    assert read_behind_a_latch() == list(range(60))
    assert rings["pinned"]


@pytest.mark.control
def test_control_a_slot_that_is_freed_when_its_upload_is_queued(monkeypatch):
    pinned_batch_at = WorkerRing.pinned_batch_at

    def without_its_owner(self, address):
        if (memory := pinned_batch_at(self, address)) is not None:
            start = memory.ctypes.data - self.ring.address
            return numpy.frombuffer(self.ring.memory, "u1", memory.size, start)

    monkeypatch.setattr(WorkerRing, "pinned_batch_at", without_its_owner)
    assert read_behind_a_latch() != list(range(60))


def test_a_tensor_that_prefetch_cannot_reach_is_not_left_in_the_ring():
    loader = DataLoader(loading.Numbered(40), 1, num_workers=1, collate_fn=loading.Hiding)
    batches = [each() for each in prefetch(loader, "interop")]
    assert [each[0, 0].item() for each in batches] == list(range(40))
    del loader
    assert eventually(nothing_is_left, gc.collect)


def test_the_programs_own_loop_over_persistent_workers_gets_ordinary_tensors():
    loader = DataLoader(loading.Numbered(30), 1, num_workers=1, persistent_workers=True)
    collate = loader.collate_fn
    list(prefetch(loader, "interop"))
    batches = list(loader)
    assert loader.collate_fn is collate and len(multiprocessing.active_children()) == 1
    assert [each[0, 0].item() for each in batches] == list(range(30))
    del loader
    assert eventually(nothing_is_left, gc.collect)


def test_a_whole_pass_leaves_its_ring_to_the_next_and_a_break_does_not(rings):
    loader = DataLoader(loading.Numbered(30), None, num_workers=1)
    list(prefetch(loader, "interop"))
    before = rings["pinned"]
    gc.disable()
    try:
        for _ in prefetch(loader, "interop"):
            break
        assert rings["pinned"] == before + 1
        assert eventually(nothing_is_left)
    finally:
        gc.enable()


def test_a_loop_that_goes_by_the_length_leaves_its_ring_too(rings):
    loader = DataLoader(loading.Numbered(30), 1, num_workers=1)
    list(itertools.islice(prefetch(loader, "interop"), len(loader)))
    before = rings["pinned"]
    next(iter(prefetch(loader, "interop")))
    assert rings["pinned"] == before + 1


def test_the_programs_sampler_is_not_asked_for_its_length():
    class Sampler(torch.utils.data.Sampler):
        def __iter__(self):
            return iter(range(4))

        def __len__(self):
            raise NotImplementedError

    loader = DataLoader(loading.Numbered(4), 2, sampler=Sampler(), num_workers=1)
    assert [numpy.array(each)[0, 0] for each in prefetch(loader, "interop")] == [0, 2]


def test_two_loops_at_once_over_one_loader():
    batches = prefetch(DataLoader(loading.Numbered(40), None, num_workers=1), "interop")
    list(batches)
    pairs = zip(batches, itertools.islice(batches, 5, None), strict=False)
    assert [(numpy.array(a)[0], numpy.array(b)[0]) for a, b in pairs] == [
        (n, n + 5) for n in range(35)
    ]


@pytest.mark.parametrize("how", ["raises", "has another shape", "hangs"])
def test_a_failing_worker_gives_the_stock_loaders_error(how):
    def error_of(around):
        timeout = 2 if how == "hangs" else 0
        with pytest.raises((KeyError, RuntimeError)) as raised:
            list(around(DataLoader(loading.Failing(how), 2, num_workers=1, timeout=timeout)))
        return raised.type, str(raised.value).strip().splitlines()[-1]

    assert error_of(lambda loader: prefetch(loader, "interop")) == error_of(iter)


@pytest.mark.children
def test_a_killed_worker_ends_the_loop_with_torchs_error():
    """In a child, since torch raises that from a signal's handler, wherever the program is."""
    program = """
import interop
from support import loading
loader = loading.torch.utils.data.DataLoader(loading.Failing("is killed"), 2, num_workers=1)
list(interop.prefetch(loader, "interop"))
"""
    result = process.python("-c", program)
    assert result.returncode == 1 and "RuntimeError: DataLoader worker" in result.stderr


def test_ctrl_c_while_a_slot_is_being_pinned_leaves_nothing_pinned(monkeypatch):
    calls, call_on = [], ring.call_on

    def interrupted(stream, name, *arguments):
        call_on(stream, name, *arguments)
        calls.append(name)
        if name == "cuMemHostRegister":
            raise KeyboardInterrupt

    monkeypatch.setattr(ring, "call_on", interrupted)
    with pytest.raises(KeyboardInterrupt):
        list(prefetch(DataLoader(loading.Numbered(40), None, num_workers=1), "interop"))
    assert eventually(lambda: calls == ["cuMemHostRegister", "cuMemHostUnregister"], gc.collect)


@pytest.mark.parametrize("obstacle", ["no room", "no pinning", "no file"])
def test_batches_that_cannot_use_it_go_the_ordinary_way(obstacle, monkeypatch, rings):
    def refuse(*_):
        raise (OSError if obstacle == "no file" else interop.CUDAError)("refused")

    if obstacle == "no room":
        monkeypatch.setattr(worker_ring, "MOST_BYTES", 1 << 16)
    elif obstacle == "no file":
        monkeypatch.setattr(os, "memfd_create", refuse)
    else:
        monkeypatch.setattr(ring, "call_on", refuse)
    loader = DataLoader(loading.Numbered(20, 1 << 14), None, num_workers=1)
    assert [numpy.array(each)[-1] for each in prefetch(loader, "interop")] == list(range(20))
    assert not rings["pinned"] and bool(rings["batches"]) == (obstacle == "no pinning")


@pytest.mark.children
def test_the_checker_is_silent():
    program = f"""
import numpy, interop
from support import loading
for size in (64, {LARGE}):
    loader = loading.torch.utils.data.DataLoader(loading.Numbered(40, size), None, num_workers=2)
    assert [numpy.array(x)[0] for x in interop.prefetch(loader, "interop")] == list(range(40))
"""
    result = checking.check("--", "-c", program, **checking.variables())
    assert not result.status and not result.findings and result.launches, result.stderr
