"""copy= on every export, and copies that only a real GPU can make."""

import cupy
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import cuda
from support.cuda import Latch
from support.layouts import LAYOUTS, base, on_gpu
from support.random_layouts import random_cases

import interop

LIBRARIES = ["cupy", "torch", "numba", "jax", "numpy"]
KINDS = ["Host", "Pinned", "Managed", "Device"]


def misaligned(mr):
    view = interop.empty(98, "uint8", mr=mr).view("float32", (2, 3, 4), offset=2)
    view.copy_from(base())
    return view


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_copy_is_made_when_asked_or_needed(library, kind):
    mr = getattr(interop, f"{kind}MemoryResource")()
    views = [on_gpu(base(), cut, mr)[1] for cut in LAYOUTS.values()]
    for view in [*views, misaligned(mr)]:
        export = getattr(view, f"to_{library}")
        try:
            like, shares = export(), True
        except BufferError:
            like, shares = export(copy=None), False
        for copy in (None, True):
            for array in (export(copy=copy), view.to_like(like, copy=copy)):
                back = interop.wrap(array)
                assert type(array) is type(like)
                assert (back.shape, back.tobytes()) == (view.shape, view.tobytes())
                assert not view.size or (back.handle == view.handle) == (shares and not copy)


@pytest.mark.parametrize("library", LIBRARIES)
def test_that_copy_follows_the_writer(library):
    writer = interop.Stream()
    buffer = interop.zeros((64, 64), "uint8", stream=writer)
    export = getattr(buffer[::-1, ::2], f"to_{library}")
    export(copy=True), cuda.sync()
    Latch(writer, patience=0.1)
    cuda.write(writer, buffer.handle, 7)
    assert interop.wrap(export(copy=True)).tobytes() == bytes([7]) * 2048


@pytest.mark.parametrize("dtype", ["M8[s]", "m8[ns]", "S8", "V8", "float8_e5m2"])
def test_cupy_gets_back_whatever_it_held(dtype):
    array = cupy.arange(4).view(interop.empty(0, dtype).dtype)
    back = interop.wrap(array).to_like(array)
    assert (back.dtype, back.shape, back.data.ptr) == (array.dtype, array.shape, array.data.ptr)


@pytest.mark.parametrize("cut", [lambda a: a, lambda a: a[1:], lambda a: a[::-3]])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("xp", [np, cupy])
def test_jnp_array_copies_as_it_does_the_array_itself(cut, dtype, xp):
    array, expected = (
        cut(xp.arange(10**6, dtype=dtype)),
        jnp.array(cut(np.arange(10**6, dtype=dtype))),
    )
    copied = jnp.array(interop.wrap(array)).block_until_ready()
    array[...] = 0
    np.testing.assert_array_equal(np.asarray(copied), np.asarray(expected), strict=True)


@pytest.mark.parametrize("transform", [jax.vmap, jax.jit])
def test_a_tracer_is_refused_briefly(transform):
    with pytest.raises(BufferError, match="inside jax.jit"):
        transform(interop.wrap)(jnp.ones((2, 2)))


@pytest.mark.parametrize("non_blocking", [True, False])
def test_a_pinned_tensor_from_a_loader(non_blocking):
    stream = interop.Stream()
    buffer = interop.empty(1 << 16, "float32", stream=stream)
    batch, spare = (torch.ones(1 << 16).pin_memory() for _ in range(2))
    del spare
    latch = Latch(stream, patience=3 if non_blocking else 0.1)
    buffer.copy_from(batch, non_blocking=non_blocking)
    del batch
    torch.zeros(1 << 16, pin_memory=True)
    assert latch.timed_out != non_blocking
    latch.open()
    assert np.array(buffer).all()


def test_large_random_layouts():
    for case in random_cases(7, 40, 16 << 20):
        shape = (*case.shape, np.dtype(case.dtype).itemsize)
        array = torch.empty(shape, dtype=torch.uint8, device="cuda").random_(0, 256)
        source = case.cut(interop.wrap(array).view(case.dtype)[..., 0])
        assert (
            source.copy().tobytes()
            == case.cut(array.cpu().numpy().view(case.dtype)[..., 0]).tobytes()
        ), case


def test_more_than_2_to_the_32_elements():
    source = torch.empty((65537, 65539), dtype=torch.uint8, device="cuda").random_(0, 255)
    buffer = interop.wrap(source)
    target = buffer.T.copy()
    result = target.to_torch()
    assert all(
        torch.equal(a, b) for a, b in zip(result.split(8192), source.T.split(8192), strict=True)
    )
    target[:, 1:].fill(255)
    assert result[:, 1:].min() == 255 and result[:, 0].max() < 255
    flat = target.view(shape=-1)
    flat.copy_from(buffer.view(shape=-1)[::-1])
    for start in (0, 2**31 - 9, 2**32 - 9, flat.size - 1000):
        assert flat[start:][:1000].tobytes() == buffer.view(shape=-1)[::-1][start:][:1000].tobytes()
    del source, buffer, target, result, flat
    torch.cuda.empty_cache(), interop.default_resource().trim()


def test_a_copy_in_a_torch_graph():
    x, graph = torch.zeros(300, 400, device="cuda"), torch.cuda.CUDAGraph()
    with cuda.torch_capture(graph):
        y = interop.wrap(x).T[::-1].to_torch(copy=None) + 1
    x.normal_()
    graph.replay()
    assert torch.equal(y, x.T.flip(0) + 1)
