"""JAX and RMM on the pool, the libraries' caches, and what torch keeps."""

import functools

import pytest
from support import process

pytestmark = pytest.mark.children
IMPORTS = """
import gc, itertools, cupy, jax, jax.numpy as jnp, pytest, rmm, torch, interop
from numba import cuda as numba
"""
TURNS = """
from interop._util.cuda import call
call("cuInit", 0)
size = int(0.6 * call("cuDeviceTotalMem", 0)) >> 20 << 20
def by_numba():
    numba.device_array(size, "u1")[:8].copy_to_host()
turns = {
    "cupy": lambda: int(cupy.zeros(size, "u1")[:8].sum()),
    "numba": by_numba,
    "torch": lambda: torch.zeros(size, dtype=torch.uint8, device="cuda")[:8].sum().item(),
    "jax": lambda: jnp.zeros((size >> 20, 1 << 20), "u1").block_until_ready().size,
    "rmm": lambda: rmm.DeviceBuffer(size=size).copy_from_host(b"12345678"),
}
"""


run = functools.partial(process.run, IMPORTS, quiet=False)


@pytest.mark.whole_card
def test_five_libraries_take_most_of_the_card_in_any_order():
    program = """
        interop.install(libraries=list(turns))
        for first, second in itertools.permutations(turns, 2):
            print(first, second, flush=True)
            turns[first](), turns[second]()
    """
    assert len(run(TURNS, program).splitlines()) == 20


@pytest.mark.whole_card
def test_a_turn_need_not_wait_for_the_last_ones_work():
    program = """
        interop.install(libraries=list(turns))
        square = jax.jit(lambda x: jax.lax.fori_loop(0, 100, lambda _, x: x @ x, x))
        small = square(jnp.eye(4096))
        def by_jax():
            square(small)
            jnp.zeros((size >> 20, 1 << 20), "u1")
        def by_torch():
            torch.cuda._sleep(10**8)
            torch.zeros(size, dtype=torch.uint8, device="cuda")
        for _ in range(3):
            by_jax(), by_torch()
        torch.cuda.synchronize()
    """
    run(TURNS, program)


@pytest.mark.whole_card
def test_their_own_caches_are_emptied_for_us_and_control_for_nobody_else():
    program = """
        turns["torch"]()
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
            turns["cupy"]()
        for name in ("torch", "cupy"):
            turns[name]()
            interop.empty(size, "u1")
            interop.drain(), interop.default_resource().trim()
    """
    run(TURNS, program)


def test_jax_and_rmm_draw_on_our_pool():
    program = """
        from interop._util.cuda import call, driver
        from support import cuda
        theirs = rmm.mr.get_current_device_resource()
        mr = interop.TrackingResource(interop.LimitResource(interop.DeviceMemoryResource(), "64MiB"))
        interop.install(mr, libraries=["jax", "rmm"])
        x = jnp.ones(1 << 20).block_until_ready()
        pool = call("cuDeviceGetDefaultMemPool", 0)
        read = lambda name: int(call("cuMemPoolGetAttribute", pool, getattr(driver.CUmemPool_attribute, name)))
        assert read("CU_MEMPOOL_ATTR_USED_MEM_CURRENT") >= x.nbytes
        assert read("CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT") < 1 << 30
        assert read("CU_MEMPOOL_ATTR_RELEASE_THRESHOLD") == 2**64 - 1
        with mr.allocate("40MiB"):
            assert read("CU_MEMPOOL_ATTR_USED_MEM_CURRENT") >= 40 << 20

        block = rmm.DeviceBuffer.to_device(b"abc")
        assert [(b.library, b.size) for b in mr.live()] == [("rmm", 3)] and block.tobytes() == b"abc"
        with pytest.raises(MemoryError, match="limit of 64.0 MiB"):
            rmm.DeviceBuffer(size=1 << 27)

        # A free on another stream follows that stream.
        cuda.prepare()
        reader, own = cuda.independent_streams()
        streams = [rmm.pylibrmm.stream.Stream(each) for each in (reader, own)]
        current = rmm.mr.get_current_device_resource()
        address = current.allocate(cuda.SIZE, streams[1])
        cuda.write(own, address, 1), cuda.sync()
        with cuda.Latch(reader):
            seen = cuda.read(reader, address)
            current.deallocate(address, cuda.SIZE, streams[0])
            cuda.write(own, current.allocate(cuda.SIZE, streams[1]), 2)
            cuda.sync(own)
        cuda.sync()
        assert (seen == 1).all()
        interop.uninstall()
        assert rmm.mr.get_current_device_resource() is theirs
        del block
    """
    run(program)


def test_too_late_for_jax():
    program = """
        jax.devices()
        with pytest.raises(RuntimeError, match="too late to install for JAX"):
            interop.install(libraries=["cupy", "jax"])
        assert cupy.cuda.get_allocator() == cupy.get_default_memory_pool().malloc
    """
    run(program)


def test_under_interop_run(tmp_path):
    (tmp_path / "job.py").write_text(
        "import os, jax.numpy as jnp, rmm\n"
        "kept = rmm.DeviceBuffer(size=4096), jnp.ones(4)\n"
        "print(os.environ['XLA_PYTHON_CLIENT_ALLOCATOR'])\n"
    )
    words = ["-m", "interop", "run", "--track", "--libraries", "jax,rmm", "job.py"]
    result = process.python(*words, cwd=tmp_path)
    assert result.stdout == "cuda_async\n" and "job.py:2  rmm" in result.stderr, result.stderr


@pytest.mark.parametrize("libraries", ["cupy,numba", "torch"])
def test_track_names_the_lines_of_a_script_with_torch_alone(tmp_path, libraries):
    (tmp_path / "job.py").write_text(
        "import torch\n"
        "def make(): return torch.ones(1 << 20, device='cuda')\n"
        "first = make()\n"
        "second = make(), make()\n"
    )
    words = ["-m", "interop", "run", "--track", "--libraries", libraries, "job.py"]
    report = " ".join(process.python(*words, cwd=tmp_path).stderr.split())
    assert "peaked at 12.0 MiB" in report
    assert "job.py:2 < job.py:4 torch 2 8.0 MiB job.py:2 < job.py:3 torch 1 4.0 MiB" in report


@pytest.mark.parametrize(
    "mr", ["interop.DeviceMemoryResource()", "'torch'", "cupy.cuda.MemoryPool()"]
)
def test_cupys_free_all_blocks_frees_what_we_cache(mr):
    program = f"""
        mr = {mr}
        interop.install(mr)
        def kept():
            theirs = mr.total_bytes() if isinstance(mr, cupy.cuda.MemoryPool) else 0
            return interop.report().cached.get("GPU 0", 0) + torch.cuda.memory_reserved() + theirs
        cupy.ones(1 << 20)
        assert kept() >= 8 << 20
        pool = cupy.get_default_memory_pool()
        assert isinstance(pool, cupy.cuda.MemoryPool) and not pool.used_bytes()
        pool.free_all_blocks()
        assert not kept()
        cupy.cuda.alloc_pinned_memory(1 << 20)
        cupy.get_default_pinned_memory_pool().free_all_blocks()
        assert "pinned" not in interop.report().cached
    """
    run(program)


def test_what_torch_gets_back_and_what_it_does_not():
    program = """
        interop.install(libraries=["torch"])
        kept = torch.ones(1 << 20, device="cuda")
        torch.ones(1 << 22, device="cuda")
        assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (4 << 20, 20 << 20)
        torch.cuda.reset_peak_memory_stats(), torch.cuda.reset_accumulated_memory_stats()
        assert torch.cuda.max_memory_reserved() == 4 << 20
        torch.cuda.set_per_process_memory_fraction(0.001)
        assert torch.cuda.get_per_process_memory_fraction() == 0.001
        with pytest.raises(RuntimeError, match="CUDA out of memory.*memory fraction allows"):
            torch.empty(1 << 28, device="cuda")
        assert "CUDA OOMs: 1" in torch.cuda.memory_summary()

        assert torch.accelerator.memory_allocated() == 0
        torch.backends.cudnn.benchmark = True
        for lost in (
            torch.cuda.memory_snapshot,
            kept.untyped_storage()._share_cuda_,
            lambda: torch.nn.Conv2d(3, 4, 3).cuda()(torch.ones(1, 3, 8, 8, device="cuda")),
        ):
            with pytest.raises(RuntimeError):
                print(lost, lost())
    """
    run(program)
