"""What convert() needs of JAX."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from interop import _native
from interop._arrays.objects import Opened
from interop._convert.hooks import HOST, ConvertHooks, Placer
from interop._native import Buffer
from interop.adapters.jax import device_of, dtypes, is_traced, private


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


def _place_of_device(device: Any) -> int:
    return device.local_hardware_id if device.platform == "gpu" else HOST


def _device_at(place: int | None) -> Any:
    return device_of(None if place == HOST else place)


@functools.cache
def _first_place(platform: str | None) -> int:
    return _place_of_device(jax.local_devices(backend=platform)[0])


def _default_place() -> int:
    chosen = jax.config.jax_default_device
    return _place_of_device(chosen) if hasattr(chosen, "platform") else _first_place(chosen)


def _place_of(array: Any) -> int | None:
    if isinstance(array, jax.core.Tracer) or len(array.devices()) > 1:
        return None
    return _place_of_device(*array.devices())


def _leaving(array: Any, _may_detach: bool) -> tuple[Any, bool]:
    if isinstance(array, jax.core.Tracer) or len(array.sharding.device_set) == 1:
        return array, False
    return jax.device_put(array, min(array.devices(), key=lambda device: device.id)), True


def _put(values: Any, place: int | None) -> Any:
    return jax.device_put(values, None if place is None else _device_at(place))


def _take(buffer: Buffer, place: int | None) -> Any:
    """Makes a JAX array on the Buffer's own memory.

    Work follows a committed array, so one that nobody placed must be free to move.
    """
    if dtypes.narrowed(buffer.dtype) == buffer.dtype:
        array = buffer.to_jax()
    else:  # for a cast
        with dtypes.enable_x64():
            array = buffer.to_jax()
    if place is not None or _place_of(array) not in (HOST, _default_place()):
        return array
    return private.array_class.require()(array.aval, array.sharding, [array], False, True)


def _cast(array: Any, dtype: Any) -> Any:
    with dtypes.enable_x64():
        return jnp.astype(array, dtype, copy=True)


def _extremes(array: Any) -> tuple[Any, Any]:
    with dtypes.enable_x64():
        return array.min().item(), array.max().item()


def _convert_own(array: Any, place: int | None, dtype: Any, copy: bool | None, _stream: Any) -> Any:
    must_cast = dtype is not None and dtype != array.dtype
    must_move = place is not None and place != _place_of(array)
    if copy is False and (must_cast or must_move):
        raise BufferError("it takes a copy to cast or move it, and copy=False")
    if must_cast or (copy and not must_move):
        array = _cast(array, dtype if must_cast else array.dtype)
    return jax.device_put(array, _device_at(place)) if must_move else array


def _open(value: Any) -> Opened | None:
    if jax.tree_util.all_leaves([value]):
        return None
    is_root = iter([True])
    parts, form = jax.tree_util.tree_flatten_with_path(value, lambda _: not next(is_root, False))
    return [path[0] for path, _ in parts], [part for _, part in parts], jax.tree.unflatten, form


HOOKS = ConvertHooks(
    has_host=lambda: _has_backend("cpu"),
    has_gpu=lambda: _has_backend("gpu"),
    has_dtype=_has_dtype,
    narrowed=dtypes.narrowed,
    place_of=_place_of,
    is_traced=is_traced,
    leaving=_leaving,
    placer=Placer(
        default_place=_default_place,
        put=_put,
        take=_take,
        copy=functools.partial(jax.device_put, may_alias=False),
        order_after=_native.order_after,
    ),
    convert_own=_convert_own,
    cast=_cast,
    extremes=_extremes,
    open=_open,
)
