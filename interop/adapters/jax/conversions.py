"""What convert() needs of JAX."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from interop._native import Buffer
from interop._registry.conversions import HOST, Conversions
from interop.adapters.jax import dtypes


@functools.cache
def _has_backend(name: str) -> bool:
    try:
        return bool(jax.local_devices(backend=name))
    except RuntimeError:
        return False


@functools.cache
def _has_dtype(dtype: Any) -> bool:
    is_number = any(jnp.issubdtype(dtype, kind) for kind in (jnp.number, jnp.bool_))
    return is_number and dtype.char not in "gGm"


def _place_of(array: Any) -> int | None:
    if isinstance(array, jax.core.Tracer) or len(array.devices()) > 1:
        return None
    (device,) = array.devices()
    return HOST if device.platform == "cpu" else device.local_hardware_id


def _leaving(array: Any) -> tuple[Any, bool]:
    if isinstance(array, jax.core.Tracer) or len(array.devices()) == 1:
        return array, False
    return jax.device_put(array, min(array.devices(), key=lambda device: device.id)), True


def _take_to_cast(buffer: Buffer) -> Any:
    with dtypes.enable_x64():
        return buffer.to_jax(copy=None)


def _cast(array: Any, dtype: Any) -> Any:
    with dtypes.enable_x64():
        return jnp.astype(array, dtype, copy=True)


CONVERSIONS = Conversions(
    has_host=lambda: _has_backend("cpu"),
    has_gpu=lambda: _has_backend("gpu"),
    splits_host=True,
    has_dtype=_has_dtype,
    narrowed=dtypes.narrowed,
    place_of=_place_of,
    leaving=_leaving,
    cast=_cast,
    take_to_cast=_take_to_cast,
)
