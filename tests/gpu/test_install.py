"""One pool under CuPy, Numba and torch. Each test needs a process of its own."""

import functools
import textwrap

import pytest
from support import process

pytestmark = pytest.mark.children

for library in ("cupy", "numba_cuda", "torch"):
    pytest.importorskip(library)

PRELUDE = """
import warnings; warnings.filterwarnings("ignore", category=UserWarning)
import cupy, torch, interop, pytest
from numba import cuda as numba
from support import cuda
"""
ON_OURS = "interop.install(libraries=['cupy', 'numba', 'torch'])"
WAYS = {"alone": "", "on torch's": "interop.install()", "on ours": ON_OURS}


run = functools.partial(process.run, PRELUDE, quiet=False)


@pytest.mark.whole_card
def test_each_library_in_turn_takes_most_of_the_card():
    program = """
        size = int(torch.cuda.mem_get_info()[1] * 0.6)
        for name, allocate in 2 * [
            ("cupy", lambda: cupy.empty(size, "uint8")),
            ("numba", lambda: numba.device_array(size, "uint8")),
            ("torch", lambda: torch.empty(size, dtype=torch.uint8, device="cuda")),
        ]:
            try:
                allocate()
            except Exception as error:
                assert "out" in str(error).lower() and "memory" in str(error).lower(), error
                print(name, end=" ")
    """
    failures = {way: run(setup, program) for way, setup in WAYS.items()}
    assert failures == {"alone": "numba torch numba torch ", "on torch's": "", "on ours": ""}


def test_training_gives_the_same_losses():
    program = """
        from support.transformer import Trainer
        torch.use_deterministic_algorithms(True)
        trainer = Trainer()
        losses = trainer.epoch() + trainer.epoch()
        assert losses[-1] < losses[0] / 2
        print(losses)
    """
    options = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    assert len({run(setup, program, **options) for setup in WAYS.values()}) == 1


FEATURES = """
    def cudnn_benchmark():
        with scope():
            layer, x = torch.nn.Conv2d(3, 8, 3).cuda(), torch.ones(2, 3, 32, 32, device="cuda")
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            assert layer(x).isfinite().all()

    def memory_allocated():
        with scope():
            before, kept = torch.cuda.memory_allocated(), torch.empty(1 << 20, device="cuda")
        assert torch.cuda.memory_allocated() - before == 4 << 20

    @scope()
    def record_stream():
        cuda.prepare()
        reader, tensor = torch.cuda.Stream(), torch.ones(cuda.SIZE, dtype=torch.uint8, device="cuda")
        torch.full_like(tensor, 2), torch.cuda.synchronize()
        with cuda.Latch(reader):
            seen = cuda.read(reader, tensor.data_ptr())
            tensor.record_stream(reader)
            del tensor
            again = [torch.full((cuda.SIZE,), 2, dtype=torch.uint8, device="cuda") for _ in range(2)]
            torch.cuda.current_stream().synchronize()
        cuda.sync()
        assert (seen == 1).all()

    def graph():
        with scope():
            x = torch.ones(1 << 20, device="cuda")
        captured = torch.cuda.CUDAGraph()
        with cuda.torch_capture(captured):
            y = x
            for _ in range(50):
                y = y + 1
        neighbours = [torch.zeros_like(x) for _ in range(8)]
        x += 1
        captured.replay()
        assert (y == 52).all() and not any(other.any() for other in neighbours)
        assert sum(share.live for share in interop.report().shares) < 64 << 20

    def reduce_overhead():
        compiled = torch.compile(lambda x: x.sin() * 2, mode="reduce-overhead")
        for value in range(4):
            with scope():
                x = torch.full((8,), float(value), device="cuda")
            assert torch.allclose(compiled(x), x.sin() * 2)

    for feature in (record_stream, graph, memory_allocated, cudnn_benchmark, reduce_overhead):
        try:
            feature()
        except Exception as error:
            print(feature.__name__, end=" ")
            print(feature.__name__, repr(error), file=__import__("sys").stderr)
"""
NO_SCOPE = "import contextlib\nscope = contextlib.contextmanager(lambda: (yield))\n"
SCOPED = """
from interop.adapters.torch import mem_pool
scope = lambda: mem_pool(interop.DeviceMemoryResource())
"""


@pytest.mark.parametrize(
    ("setup", "lost"),
    [
        (NO_SCOPE + "interop.install()", ""),
        (NO_SCOPE + ON_OURS, "cudnn_benchmark reduce_overhead "),
        (SCOPED, ""),
    ],
    ids=["on torch's", "on ours", "mem_pool"],
)
def test_what_torch_keeps(setup, lost):
    result = process.python("-c", PRELUDE + setup + textwrap.dedent(FEATURES))
    assert (result.returncode, result.stdout) == (0, lost), result.stderr[-3000:]


def test_plain_install_draws_on_torchs_allocator():
    run(
        "interop.install()",
        """
        arrays = [cupy.ones(1 << 20, "uint8"), numba.device_array(1 << 20, "uint8")]
        assert torch.cuda.memory_allocated() == 2 << 20
        assert {s.library: s.live for s in interop.report().shares} == {"cupy": 1 << 20, "numba": 1 << 20}
        arrays.clear(), interop.drain()
        assert torch.cuda.memory_allocated() == cupy.get_default_memory_pool().total_bytes() == 0
        """,
    )


RACE = """
    cuda.prepare()
    producer, consumer = cupy.cuda.Stream(non_blocking=True), torch.cuda.Stream()
    with producer, torch.cuda.stream(consumer):
        [cupy.full(cuda.SIZE, 0, "uint8") for _ in range(2)]
        tensor = torch.from_dlpack(cupy.full(cuda.SIZE, 1, "uint8"))
        with cuda.Latch(consumer):
            seen = cuda.read(consumer, tensor.data_ptr())
            del tensor
            again = [cupy.full(cuda.SIZE, 2, "uint8") for _ in range(2)]
            producer.synchronize()
    cuda.sync()
    print(set(seen.tolist()))
"""


@pytest.mark.parametrize("way", ["on torch's", "on ours"])
def test_context_ordering_protects_a_direct_hand_over(way):
    assert run(f"{WAYS[way]}; interop.configure(ordering='context')", RACE) == "{1}\n"


@pytest.mark.control
def test_control_a_direct_hand_over():
    assert run("", RACE) == "{2}\n"


def test_each_library_gets_its_own_error_and_recovers():
    run(
        "mr = interop.LimitResource(interop.DeviceMemoryResource(), '8MiB')\n"
        "interop.install(mr, libraries=['cupy', 'numba', 'torch'])",
        """
        for allocate, error in [
            (lambda n: cupy.empty(n, "uint8"), cupy.cuda.memory.OutOfMemoryError),
            (lambda n: numba.device_array(n, "uint8"), numba.cudadrv.driver.CudaAPIError),
            (lambda n: torch.empty(n, dtype=torch.uint8, device="cuda"), RuntimeError),
        ]:
            kept = allocate(5 << 20)
            with pytest.raises(error, match="limit of 8.0 MiB.*interop holds GPU 0: 5.0 MiB live"):
                allocate(4 << 20)
            allocate(2 << 20), allocate(0)
            del kept
        assert numba.current_context().get_memory_info().total == 8 << 20
        torch.cuda.empty_cache()
        assert mr.live_bytes == 0 and "GPU 0" not in interop.report().cached
        """,
    )


def test_cupy_can_be_undone_and_covers_pinned_memory():
    run(
        "mr = interop.TrackingResource(interop.DeviceMemoryResource())",
        """
        import cupyx
        theirs = cupy.cuda.get_allocator()
        interop.install(mr, libraries=["cupy"]), interop.install(mr, libraries="cupy")
        kept, pinned = cupy.arange(8), cupyx.zeros_pinned(1024, "uint8")
        assert [(s.place, s.library) for s in interop.report().shares] == [("pinned", "cupy"), ("GPU 0", "cupy")]
        assert mr.live()[0].source.startswith("<string>:") and cupy.asarray(pinned).sum() == 0
        interop.uninstall()
        assert cupy.cuda.get_allocator() == theirs and interop.default_resource() is not mr
        assert (kept * 2).sum() == 56 and mr.live_bytes == 64
        assert any(pool.name.startswith("CuPy") for pool in interop.report().other_pools)
        """,
    )


def test_install_is_all_or_nothing():
    run(
        "theirs = cupy.cuda.get_allocator()",
        """
        with pytest.raises(ValueError, match="own allocator"):
            interop.install("torch", libraries=["torch"])
        with pytest.raises(RuntimeError, match="too late to install for torch.*before torch's first"):
            interop.install(libraries=["cupy", "numba", "torch"])
        with cupy.cuda.using_allocator(theirs), pytest.raises(RuntimeError, match="using_allocator"):
            interop.install()
        kept = numba.device_array(8), cupy.empty(8)
        assert not interop.report().shares and len(interop.report().other_pools) == 2
        """,
    )


def test_torch_on_a_python_resource():
    run(
        "from support.resources import Recording\n"
        "mr = Recording(interop.DeviceMemoryResource()); interop.install(mr, libraries=['torch'])",
        """
        x = torch.ones(8, device="cuda", requires_grad=True)
        (x * x).sum().backward()
        assert x.grad.tolist() == [2] * 8
        del x
        torch.cuda.empty_cache(), interop.drain()
        assert len(mr.freed) >= 4 and not interop.report().shares
        """,
    )


def test_interop_run(tmp_path):
    (tmp_path / "script.py").write_text(
        textwrap.dedent("""
            import os, sys
            import cupy, pytest, torch
            from numba import cuda
            assert not torch.cuda.is_initialized()
            kept = [cupy.ones(20 << 20, "uint8"), cuda.device_array(20 << 20, "uint8")]
            with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
                cupy.empty(40 << 20, "uint8")
            with pytest.raises(RuntimeError, match="out of memory"):
                torch.empty(40 << 20, dtype=torch.uint8, device="cuda")
            print(torch.cuda.get_allocator_backend(), sys.argv[1:])
            sys.exit(7)
        """)
    )
    for libraries, backend in (("cupy,numba", "native"), ("cupy,numba,torch", "pluggable")):
        options = ["--limit", "64MiB", "--track", "--libraries", libraries]
        result = process.python("-m", "interop", "run", *options, tmp_path / "script.py", "--limit")
        assert (result.returncode, result.stdout) == (7, f"{backend} ['--limit']\n"), result.stderr
        assert "peaked at 40.0 MiB" in result.stderr and "script.py:6  numba" in result.stderr
