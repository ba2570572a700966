"""convert() between every pair of sides. A side is a library and a place, as in "torch cuda"."""

import contextlib
from importlib import import_module

import ml_dtypes
import numpy
import pytest
from hypothesis import strategies as st
from hypothesis.extra import numpy as strategies

import interop

DTYPES = ["bool", "uint8", "int16", "int32", "int64", "float16", "float32", "float64", "complex64"]
DTYPES += [ml_dtypes.bfloat16]


def library_of(side):
    name = side.split()[0]
    return pytest.importorskip({"numba": "numba.cuda"}.get(name, name))


@contextlib.contextmanager
def wide_types(*sides):
    if any(side.startswith("jax") for side in sides):
        with import_module("interop.adapters.jax.dtypes").enable_x64():
            yield
    else:
        yield


def make(side, whole, view=lambda array: array):
    """view(whole) in new memory there, with as much of that layout as the library has."""
    name, place = side.split()
    library_of(side)
    mr = interop.DeviceMemoryResource() if place == "cuda" else interop.HostMemoryResource()
    buffer = view(interop.wrap(whole).copy(mr=mr))
    return buffer if name == "interop" else buffer.export(name, copy=None)


def values(array):
    return numpy.array(interop.wrap(array))


def side_of(array):
    name = type(array).__module__.partition(".")[0].replace("jaxlib", "jax")
    return f"{name} {'cpu' if interop.wrap(array).is_host_accessible else 'cuda'}"


@st.composite
def cases(draw):
    shape = draw(strategies.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=5))
    whole = (numpy.arange(numpy.prod(shape, dtype=int)) % 100).reshape(shape)
    index = tuple(draw(st.slices(length)) for length in shape)
    axes = draw(st.permutations(range(len(shape))))
    dtype = numpy.dtype(draw(st.sampled_from(DTYPES)))
    wanted = None if dtype.kind == "c" else draw(st.none() | st.sampled_from(DTYPES))
    view = lambda array: array[(*index, ...)].transpose(*axes)  # noqa: E731
    return numpy.asarray(whole, dtype), view, wanted, draw(st.sampled_from([None, True, False]))


def check(source, target, case):
    whole, view, dtype, copy = case
    library_of(source), library_of(target)
    name, place = target.split()
    expected = view(whole).astype(dtype or whole.dtype)
    with wide_types(source, target):
        given = make(source, whole, view)
        options = {"dtype": dtype, "device": place, "copy": copy}
        needs_copy = expected.dtype != whole.dtype or source.split()[1] != place
        try:
            result = interop.convert(given, name, **options)
        except BufferError:
            assert copy is False
            if not needs_copy:
                with pytest.raises(BufferError):
                    interop.wrap(given).export(name)
            return
        assert side_of(result) == target or not expected.size
        numpy.testing.assert_array_equal(values(result), expected, strict=True)
        if expected.size:
            is_shared = interop.wrap(result).handle == interop.wrap(given).handle
            assert copy is None or is_shared == (copy is False)
            is_own = source == target
            assert (
                copy is False
                or is_own
                or name == "numpy"
                or name == "interop"
                or not (is_shared and "jax" in source + target)
            )
            assert not (is_shared and needs_copy)


def sparse_matrix(side, dense, kind):
    sparse = pytest.importorskip("scipy.sparse")
    name, place = side.split()
    if name == "torch":
        torch = library_of(side)
        return torch.tensor(dense, device=place).to_sparse(layout=getattr(torch, f"sparse_{kind}"))
    matrix = getattr(sparse, f"{kind}_matrix")(dense)
    return (
        matrix
        if name == "scipy"
        else getattr(library_of("cupyx.scipy.sparse"), f"{kind}_matrix")(matrix)
    )


def check_sparse(source, target, kind, dtype):
    name, place = target.split()
    library_of(target)
    for dense in (
        numpy.float32([[0, 1, 0, 2], [0, 0, 0, 0], [3, 0, 4, 0]]),
        numpy.zeros((2, 3), "f4"),
    ):
        result = interop.convert(
            sparse_matrix(source, dense, kind), name, device=place, dtype=dtype
        )
        assert type(result).__module__.startswith(name)
        assert kind in str(getattr(result, "format", None) or result.layout)
        whole = result.to_dense() if name == "torch" else result.toarray()
        assert side_of(whole).endswith(place)
        numpy.testing.assert_array_equal(values(whole), dense.astype(dtype or "f4"), strict=True)
