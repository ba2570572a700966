"""as_resource(), and torch's MemPool over our resources."""

import numpy as np
import pytest
from support import cuda
from support.cuda import SIZE, Latch, RawStream
from support.libraries import core, cupy, jax, rmm, torch
from support.resources import Recording

import interop
from interop.adapters.torch import mem_pool


def core_device():
    core.Device(0).set_current()
    return core.Device(0).memory_resource


SOURCES = {
    "torch": lambda: "torch",
    "cupy": cupy.cuda.MemoryPool,
    "cupy async": cupy.cuda.MemoryAsyncPool,
    "rmm async": rmm.mr.CudaAsyncMemoryResource,
    "rmm pool": lambda: rmm.mr.PoolMemoryResource(rmm.mr.CudaMemoryResource(), 1 << 24),
    "cuda.core": core_device,
}


@pytest.fixture(params=SOURCES)
def mr(request):
    return interop.TrackingResource(interop.as_resource(SOURCES[request.param]()))


def test_blocks_work_and_go_back(mr):
    for size in (0, 1, 1 << 20):
        with mr.allocate(size, stream=interop.Stream()) as buffer:
            buffer.fill(3)
            assert (np.array(buffer) == 3).all() and buffer.device_id == 0
    mr.trim()
    assert mr.live_bytes == 0


@pytest.mark.whole_card
def test_exhaustion(mr):
    with pytest.raises(interop.OutOfMemoryError, match="interop holds"):
        mr.allocate(1 << 45)
    assert mr.allocate(8).size == 8


@pytest.mark.parametrize("kind", [interop.Stream, RawStream])
@pytest.mark.parametrize("moved", [False, True])
def test_no_reuse_under_a_late_reader(mr, kind, moved):
    producer, reader = interop.Stream(), kind()
    [mr.allocate(SIZE, stream=producer) for _ in range(2)]
    buffer = mr.allocate(SIZE, stream=producer)
    buffer.fill(1)
    cuda.sync()
    with Latch(reader):
        with buffer.use(reader) as pointer:
            seen = cuda.read(reader, pointer)
        buffer.close(reader if moved else None)
        again = mr.allocate(SIZE, stream=producer)
        again.fill(2)
        cuda.becomes_idle(producer, 0.05)
    cuda.sync()
    assert (seen == 1).all()


@pytest.mark.parametrize("make", [core.LegacyPinnedMemoryResource, rmm.mr.ManagedMemoryResource])
def test_host_accessible_sources(make):
    core_device()
    mr = interop.as_resource(make())
    with mr.allocate(64) as buffer:
        buffer.fill(5)
        assert mr.is_host_accessible and (buffer.to_numpy() == 5).all()


@pytest.mark.parametrize("layer", [lambda upstream: upstream, Recording])
def test_a_scoped_mem_pool(layer):
    mr = interop.LimitResource(layer(interop.DeviceMemoryResource()), "64MiB")
    with mem_pool(mr) as pool:
        inside = torch.ones(1 << 22, device="cuda")
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(1 << 24, device="cuda")
    outside = torch.ones(1 << 24, device="cuda")
    assert mr.live_bytes == 16 << 20 and inside.sum() == outside.sum() / 4
    del inside, pool
    torch.cuda.empty_cache()
    interop.drain()
    assert mr.live_bytes == 0


def test_the_report_names_the_other_pools():
    kept = [cupy.empty(8), torch.empty(8, device="cuda"), jax.numpy.ones(8)]
    names = " ".join(pool.name for pool in interop.report().other_pools)
    assert kept and "CuPy" in names and "torch" in names and "JAX" in names
