"""Small functions of JAX and torch, and their bridges."""

import collections
import dataclasses

import numpy
import pytest

import interop

torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
from interop.adapters.jax.dtypes import enable_x64 as enable_x64  # noqa: E402

jnp = jax.numpy


def wave_in_jax(x, w):
    return jnp.tanh(x * w) * jnp.sin(x)


wave, jitted_wave = interop.bridge(wave_in_jax, "jax"), interop.bridge(jax.jit(wave_in_jax), "jax")


both_ways = pytest.mark.parametrize("jit", [lambda f: f, jax.jit], ids=["as it is", "jitted"])


def native_wave(x, w):
    return torch.tanh(x * w) * torch.sin(x)


Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True)
class Scaled:
    value: object
    by: int


def nested(data, *, label):
    point, scaled = data["z"]
    assert list(data) == ["z", "a"] and data["a"] is None
    return {"z": Point(point.y * scaled.by, [point.x * scaled.value]), "a": (label, None)}


ROWS = numpy.float32([[0.1, 0.2, 0.3], [0.4, 0.5, 0.6]])


torch_wave = interop.bridge(native_wave, "torch")
