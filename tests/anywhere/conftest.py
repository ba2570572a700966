"""Fixtures that turn a NumPy array into a library's: on the GPU if there is one, or on the host.

`make` and `make_other` go through the libraries.
"""

import numpy
import pytest
from support import sim

import interop


def _maker(library):
    if not sim.library:
        from support.libraries import MAKERS

        return MAKERS[library]
    if library == "torch":
        from_numpy = pytest.importorskip("torch").from_numpy
        return lambda array: from_numpy(array.copy())
    if library == "jax":
        jax = pytest.importorskip("jax")
        return lambda array: jax.device_put(array, jax.devices()[0])
    return numpy.array if library == "numpy" else lambda array: interop.wrap(array.copy())


def pytest_generate_tests(metafunc):
    others = ["numpy", "torch", "jax"] if sim.library else ["cupy", "torch", "numba", "jax"]
    every = [*others, "buffer", *([] if sim.library else ["numba on a stream"])]
    for fixture, libraries in (("make", every), ("make_other", others)):
        if fixture in metafunc.fixturenames:
            metafunc.parametrize(fixture, libraries, indirect=True)


@pytest.fixture
def device():
    return "cpu" if sim.library else "cuda"


@pytest.fixture
def make(request):
    return _maker(request.param)


@pytest.fixture
def make_other(request):
    return _maker(request.param)


@pytest.fixture
def tensor():
    return _maker("torch")


@pytest.fixture
def jax_array():
    return _maker("jax")
