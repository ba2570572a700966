"""The arguments of a conversion, checked once for all its arrays."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from types import ModuleType, NoneType
from typing import Any

import numpy as np

from interop import _native
from interop._convert import libraries
from interop._convert.hooks import HOST
from interop._convert.libraries import Endpoint

CURRENT_GPU = -2
"""As a place: the one that is current when an array is converted."""


@dataclasses.dataclass(frozen=True, slots=True)
class Target:
    library: Endpoint
    place: int | None = None
    dtype: Any = None
    """None, a dtype, or a dict from dtypes to dtypes."""
    copy: bool | None = None
    stream: Any = None
    own_device: Any = None
    """For to_device(), where the library has devices that no place tells apart."""
    may_detach: bool = False
    """Whether a computed tensor may lose its gradient."""
    may_refill: bool = True
    """Whether the program may write a source once it has been copied."""

    def but(self, **changes: Any) -> "Target":
        return dataclasses.replace(self, **changes)

    def current_gpu(self) -> int:
        if self.stream is None:
            return _native.current_device()
        return _native.resolve_stream(self.stream, None).device_id

    def named_place(self) -> int | None:
        return self.current_gpu() if self.place == CURRENT_GPU else self.place

    def destination(self, here: int) -> int:
        """Says where data that is `here` should go."""
        if self.place is not None:
            return self.current_gpu() if self.place == CURRENT_GPU else self.place
        hooks = self.library.hooks
        if here != HOST:
            return here if hooks.has_gpu() else HOST
        if hooks.placer and self.copy is not False:
            return hooks.placer.default_place()
        return HOST if hooks.has_host() else self.current_gpu()

    def stream_on(self, gpu: int) -> Any:
        """The one on which the result will be used."""
        ask = self.library.adapter and self.library.adapter.current_stream
        return ask(gpu) if ask and self.stream is None else self.stream

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls a function with `stream` current in the library."""
        enter = self.stream is not None and self.library.adapter and self.library.adapter.on_stream
        if not enter:
            return function(*arguments)
        stream = _native.resolve_stream(self.stream, None)
        return enter(lambda _: function(*arguments), stream)(stream)


def _place_named(device: Any) -> int:
    if hasattr(device, "platform"):  # JAX's
        return (
            HOST if device.platform == "cpu" else _native.current_device(device.local_hardware_id)
        )
    number = device if type(device) is int else getattr(device, "device_id", None)
    if (number := getattr(device, "id", number)) is not None:
        return _native.current_device(number)
    if not (name := libraries.DEVICE.fullmatch(str(device))):
        raise ValueError(
            f"device: expected 'cpu', 'cuda', 'cuda:1' or a library's own device, not {device!r}"
        )
    if not name["gpu"]:
        return HOST
    current = _native.current_device(name["number"] and int(name["number"]))
    return current if name["number"] else CURRENT_GPU


def _with_device(target: Target, given: Any) -> Target:
    library, device = target.library, given
    if library.namespace is not None and type(given).__module__.startswith(library.name):
        return target.but(own_device=given)
    if hasattr(given, "device_set"):
        if len(given.device_set) != 1:
            raise ValueError(
                f"device: the sharding {given} has {len(given.device_set)} devices, and convert() "
                "fills one. Pass its result to jax.device_put()"
            )
        (device,) = given.device_set
    is_own = library.hooks.placer and hasattr(device, "platform")
    return target.but(place=_place_named(device), own_device=given if is_own else None)


def _like(target: Target, array: Any) -> Target:
    library = target.library
    if library.namespace is not None and hasattr(array, "to_device"):
        return target.but(own_device=array.device)
    if library.hooks.is_traced(array):
        return target
    if library.hooks.placer:
        return _with_device(target, array.device)
    if (place := libraries.place_of(library, array)) is None:
        raise ValueError(
            f"to: that array is on the device '{array.device}', where convert() cannot put values. "
            "Name its library, and give a place as device="
        )
    return target.but(place=place)


def _as_dtype(dtype: Any, library: Endpoint) -> Any:
    if library.namespace is not None and type(dtype).__module__.startswith(library.name):
        dtype = next((name for name, own in vars(library.namespace).items() if own is dtype), dtype)
    return _native.as_dtype(dtype)


def _result_dtype(given: Any, library: Endpoint) -> Any:
    dtype = _as_dtype(given, library)
    if not library.hooks.has_dtype(dtype):
        raise TypeError(f"dtype: {library.name} has no {dtype}")
    return dtype


def _checked(to: Any, dtype: Any, device: Any, copy: Any, stream: Any) -> Target:
    library = libraries.meant_by(to)
    if isinstance(dtype, Mapping):
        dtype = {
            np.dtype(object)
            if own in (object, "object")
            else _as_dtype(own, library): _result_dtype(new, library)
            for own, new in dtype.items()
        }
    elif dtype is not None:
        dtype = _result_dtype(dtype, library)
    target = Target(library, None, dtype, copy, stream, None, library.name == "numpy")
    if device is not None:
        target = _with_device(target, device)
    elif libraries.is_array(to):
        target = _like(target, to)
    is_possible = library.hooks.has_host if target.place == HOST else library.hooks.has_gpu
    if target.place is not None and not is_possible():
        where = "the host" if target.place == HOST else "a GPU"
        raise ValueError(f"device: {library.name} cannot have an array on {where} here")
    return target


_remembered = functools.lru_cache(256, typed=True)(_checked)
# Arguments of these types mean the same at every call.
_LASTING: set[type] = {str, int, NoneType, ModuleType, type}


def made_from(to: Any, dtype: Any, device: Any, copy: Any, stream: Any) -> Target:
    if copy is not None and type(copy) is not bool:
        raise TypeError(f"copy must be True, False or None, not {copy!r}")
    if type(to) in _LASTING and type(dtype) in _LASTING and type(device) in _LASTING:
        target = _remembered(to, dtype, device, copy, None)
        return target if stream is None else target.but(stream=stream)
    target = _checked(to, dtype, device, copy, stream)
    for each in (dtype, device):
        if type(each).__name__ in ("dtype", "device") or isinstance(each, np.dtype):
            _LASTING.add(type(each))
    return target
