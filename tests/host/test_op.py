"""Ops on the host."""

import numpy
import pytest
from support.ops import BASE, like, scale

import interop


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
