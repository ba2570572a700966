"""Shapes, strides, views and host copies, against NumPy."""

import numpy as np
import pytest
from support.layouts import LAYOUTS, base

import interop

HOST = interop.HostMemoryResource()
layouts = pytest.mark.parametrize("cut", LAYOUTS.values(), ids=LAYOUTS)


@layouts
@pytest.mark.parametrize("capsule", [False, True])
@pytest.mark.parametrize("export", [np.from_dlpack, np.asarray, interop.Buffer.to_numpy])
def test_round_trip(cut, capsule, export):
    source = cut(base())
    buffer = interop.wrap(source.__dlpack__(max_version=(1, 0)) if capsule else source)
    assert (buffer.shape, buffer.size, buffer.nbytes) == (source.shape, source.size, source.nbytes)
    assert buffer.is_c_contiguous == source.flags.c_contiguous
    back = export(buffer)
    np.testing.assert_array_equal(back, source, strict=True)
    assert source.flags.writeable == (not buffer.readonly)
    # An older NumPy's from_dlpack makes every array read-only, unless its pointer is null.
    own = np.from_dlpack(source) if export is np.from_dlpack and source.size else source
    assert back.flags.writeable == own.flags.writeable
    if source.size:
        assert back.ctypes.data == source.ctypes.data == buffer.handle


@layouts
def test_copy_to(cut):
    source = cut(base())
    target = np.zeros(source.shape, source.dtype, order="F")
    interop.wrap(source).copy_to(target)
    np.testing.assert_array_equal(target, source)


@layouts
def test_fill_touches_only_the_view(cut):
    ours, numpys = base(), base()
    if not cut(ours).flags.writeable:
        with pytest.raises(ValueError, match="read-only"):
            interop.wrap(cut(ours)).fill(-1)
    else:
        interop.wrap(cut(ours)).fill(-1)
        cut(numpys)[...] = -1
    np.testing.assert_array_equal(ours, numpys)


def test_an_overlapping_copy():
    data = np.arange(8)
    interop.wrap(data).copy_from(data[::-1])
    assert data.tolist() == [7, 6, 5, 4, 3, 2, 1, 0]


def test_a_copy_does_not_convert():
    buffer = interop.wrap(np.zeros(4, "f4"))
    for other in (np.zeros(4, "i4"), np.zeros((2, 2), "f4")):
        with pytest.raises(ValueError, match="cannot copy .* to float32 of shape"):
            buffer.copy_from(other)
    with pytest.raises(ValueError, match="read-only"):
        interop.wrap(np.zeros(3, "u1")).copy_to(b"abc")


@pytest.mark.parametrize("value", [300, -1, 1.5, "7", None, [1, 2], float("nan")])
def test_fill_refuses_what_the_type_cannot_hold(value):
    with pytest.raises((TypeError, ValueError, OverflowError), match="cannot fill"):
        HOST.allocate(2).fill(value)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, lambda a: a),
        ({"dtype": "int32"}, lambda a: a.view("i4")),
        ({"dtype": "uint8"}, lambda a: a.view("u1")),
        ({"dtype": "float64"}, lambda a: a.view("f8")),
        ({"shape": (6, -1)}, lambda a: a.reshape(6, -1)),
        ({"shape": np.int64(5), "offset": 8}, lambda a: a.ravel()[2:7]),
        ({"offset": 8}, lambda a: a.ravel()[2:]),
        ({"shape": (), "offset": 4}, lambda a: a[0, 0, 1, ...]),
        ({"shape": [3], "strides": [-8], "offset": 16}, lambda a: a.ravel()[4::-2]),
        ({"shape": (0,), "offset": 96}, lambda a: a.ravel()[24:]),
    ],
)
def test_view(arguments, expected):
    source = base()
    view = interop.wrap(source).view(**arguments).to_numpy()
    np.testing.assert_array_equal(view, expected(source), strict=True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"shape": 25}, "out of bounds"),
        ({"shape": 24, "offset": 1}, "out of bounds"),
        ({"offset": -4}, "out of bounds"),
        ({"offset": 2**63 - 1}, "out of bounds"),
        ({"shape": 2, "strides": -4}, "out of bounds"),
        ({"shape": 2, "strides": 2**62, "offset": 8}, "out of bounds"),
        ({"shape": 5, "strides": 2**62}, "overflows"),
        ({"shape": (2**40, 2**40)}, "overflows"),
        ({"shape": 2**70}, "overflows"),
        ({"shape": (1,) * 65}, "too many dimensions"),
        ({"shape": (-2, 3)}, "negative"),
        ({"shape": (-1, -1)}, "negative"),
        ({"shape": (5, -1)}, "do not divide"),
        ({"shape": (2, 2), "strides": (4,)}, "do not match"),
        ({"dtype": "S3"}, "do not divide"),
    ],
)
def test_a_bad_view_names_the_cause(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        interop.wrap(base()).view(**arguments)


def test_a_view_cannot_regain_what_its_parent_lost():
    part = HOST.allocate(64).view(shape=8, offset=8, readonly=True)
    assert part.view().readonly
    with pytest.raises(ValueError, match="out of bounds"):
        part.view(shape=9)
    with pytest.raises(ValueError, match="read-only"):
        part.use(write=True).__enter__()


def test_reshaping_needs_contiguous_memory():
    with pytest.raises(ValueError, match="not C-contiguous"):
        interop.wrap(base().T).view(shape=24)


@pytest.mark.parametrize("shape", [2.5, "ab", (1, None), True, None])
def test_a_shape_is_made_of_integers(shape):
    with pytest.raises(TypeError, match="shape: expected an integer"):
        interop.empty(shape, "uint8", mr=HOST)
