"""Ops on the host."""

import numpy
import pytest
from support.op_contract import *  # noqa: F403
from support.op_contract import BASE
from support.op_options import *  # noqa: F403
from support.ops import like, scale

import interop


@pytest.fixture
def tensor():
    torch = pytest.importorskip("torch")
    return lambda array: torch.from_numpy(array.copy())


@pytest.fixture
def jax_array():
    jax = pytest.importorskip("jax")
    with jax.default_device(jax.devices("cpu")[0]):
        yield lambda array: jax.device_put(array, jax.devices("cpu")[0])


def maker(request):
    plain = {"numpy": numpy.array, "buffer": lambda array: interop.wrap(array.copy())}
    return plain.get(request.param) or request.getfixturevalue(request.param)


make = pytest.fixture(maker, params=["numpy", "buffer", "tensor", "jax_array"], name="make")
make_other = pytest.fixture(maker, params=["numpy", "tensor", "jax_array"], name="make_other")


def test_an_array_of_no_library_gives_a_buffer():
    assert numpy.array(scale(memoryview(BASE))).tolist() == (2 * BASE).tolist()
    with pytest.raises(TypeError, match="not a memoryview"):
        interop.empty_like(memoryview(BASE))


def test_mistakes_in_the_definition_and_the_call():
    with pytest.raises(TypeError, match="out must be a function"):
        interop.op(out=((3,), "float32"))
    with pytest.raises(ValueError, match="order must be 'C' or 'K'"):
        interop.op(out=like, order="F")
    with pytest.raises(ValueError, match="autocast must be 'low', 'float32' or None"):
        interop.op(out=like, autocast=True)
    with pytest.raises(TypeError, match="decorates a function"):
        interop.op(out=like)(3)
    with pytest.raises(ValueError, match="writes names 'y', which is not an input"):
        interop.op(out=like, writes=["y"])(lambda stream, out, x: None)
    with pytest.raises(ValueError, match="writes names 'out', which is not an input"):
        interop.op(out=like, writes="out")(lambda stream, out, x: None)(BASE)
    with pytest.raises(TypeError, match="needs an array, passed by position"):
        scale(x=BASE)
    with pytest.raises(TypeError, match="gian"):
        scale(BASE, gian=3)


def test_a_keyword_that_torch_cannot_trace(tensor):
    with pytest.raises(TypeError, match=r"cannot trace the keyword gain=\{\}"):
        scale.torch_op(tensor(BASE), gain={})
