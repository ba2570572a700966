"""Indexing and transposes give NumPy's views."""

import collections.abc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support.layouts import LAYOUTS, base

import interop


def same_view(buffer, array):
    assert (buffer.shape, buffer.ndim) == (array.shape, array.ndim)
    np.testing.assert_array_equal(buffer.to_numpy(), array, strict=True)
    if array.size:
        assert (buffer.handle, buffer.strides) == (array.ctypes.data, array.strides)


@given(st.data(), st.sampled_from(list(LAYOUTS)))
def test_any_basic_index(data, layout):
    array = LAYOUTS[layout](base())
    index = data.draw(arrays.basic_indices(array.shape, allow_newaxis=True))
    items = index if isinstance(index, tuple) else (index,)
    same_view(interop.wrap(array)[index], array[items if ... in items else (*items, ...)])


@pytest.mark.parametrize(
    "axes", [(), (None,), (1, 0, 2), ((2, 0, 1),), ([-1, 0, -2],), (np.array([1, 2, 0]),)]
)
def test_transpose(axes):
    array = base()
    same_view(interop.wrap(array).transpose(*axes), array.transpose(*axes))
    same_view(interop.wrap(array).T, array.T)


@pytest.mark.parametrize("axes", [(0, 1), (0, 1, 1), (0, 1, 3), (0, 1, -4), (0, 1, 2, 3), ((),)])
def test_bad_axes(axes):
    with pytest.raises(ValueError, match="each of the Buffer's 3 axes once"):
        interop.wrap(base()).transpose(*axes)


@pytest.mark.parametrize(
    ("index", "cause"),
    [
        (2, "index 2 is out of bounds for axis 0 with size 2"),
        ((0, -4), "index -4 is out of bounds for axis 1"),
        (2**70, "cannot fit"),
        ((0, 0, 0, 0), "too many indices"),
        ((..., ...), "only one ellipsis"),
        ((None,) * 62, "too many dimensions"),
        *((index, "integers, slices") for index in ([0], np.array([0]), True, np.True_, 1.0, "a")),
    ],
)
def test_bad_indices(index, cause):
    with pytest.raises(IndexError, match=cause):
        interop.wrap(base())[index]


def test_odd_but_good_indices():
    array = base()
    buffer = interop.wrap(array)
    same_view(buffer[np.int8(1), np.array(2)], array[1, 2])
    assert buffer[:: 2**62, -(2**70) : 2**70].to_numpy().tolist() == array[:1].tolist()
    with pytest.raises(ValueError, match="step cannot be zero"):
        buffer[::0]


def test_a_view_outlives_its_buffer_and_stays_read_only():
    with interop.zeros((2, 3), "int8", mr=interop.HostMemoryResource()) as buffer:
        row, frozen = buffer[1], buffer.view(readonly=True).T[0]
    row.fill(4)
    assert frozen.readonly and frozen.to_numpy().tolist() == [0, 4]
    with pytest.raises(ValueError, match="closed"):
        buffer[0]


def test_it_is_no_sequence():
    buffer = interop.wrap(np.zeros((0, 3)))
    assert buffer and not isinstance(buffer, collections.abc.Iterable)
    for walk in (iter, len, list, lambda b: 0 in b):
        with pytest.raises(TypeError):
            walk(buffer)
