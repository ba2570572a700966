"""The arguments of a conversion, checked once for all its arrays."""

import re
from typing import Any, NamedTuple

from interop import _native
from interop._convert import libraries
from interop._convert.libraries import Library
from interop._registry.conversions import HOST

GPU_NAME = re.compile(r"(cuda|gpu)(:(?P<number>\d+))?")


class Wish(NamedTuple):
    library: Library
    place: int | None = None
    dtype: Any = None
    copy: bool | None = None
    stream: Any = None
    own_device: Any = None
    """For to_device(), where the library has devices that no place tells apart."""

    def current_gpu(self) -> int:
        return _native.resolve_stream(self.stream, None).device_id

    def destination(self, here: int) -> int:
        """Of data that is `here`."""
        if self.place is not None:
            return self.place
        if here == HOST:
            return HOST if self.library.rules.has_host() else self.current_gpu()
        return here if self.library.rules.has_gpu() else HOST

    def stream_on(self, gpu: int) -> Any:
        """The one on which the result will be used."""
        ask = self.library.adapter and self.library.adapter.current_stream
        return ask(gpu) if ask and self.stream is None else self.stream


def _place_named(device: Any, wish: Wish) -> int | None:
    if hasattr(device, "platform"):  # JAX's
        return (
            HOST if device.platform == "cpu" else _native.current_device(device.local_hardware_id)
        )
    number = device if type(device) is int else getattr(device, "device_id", None)
    if (number := getattr(device, "id", number)) is not None:
        return _native.current_device(number)
    if not (name := GPU_NAME.fullmatch(str(device))):
        return HOST if str(device) in ("cpu", "cpu:0") else None
    return _native.current_device(int(name["number"])) if name["number"] else wish.current_gpu()


def _with_device(wish: Wish, device: Any) -> Wish:
    library = wish.library
    if library.namespace is not None and type(device).__module__.startswith(library.name):
        return wish._replace(own_device=device)
    if (place := _place_named(device, wish)) is None:
        raise ValueError(
            f"device: expected 'cpu', 'cuda', 'cuda:1' or a library's own device, not {device!r}"
        )
    is_one_of_several = library.rules.splits_host and place == HOST and hasattr(device, "platform")
    return wish._replace(place=place, own_device=device if is_one_of_several else None)


def _like(wish: Wish, array: Any) -> Wish:
    library = wish.library
    if library.namespace is not None and hasattr(array, "to_device"):
        return wish._replace(own_device=array.device)
    place = libraries.place_of(library, array)
    if library.rules.splits_host and place == HOST:
        return _with_device(wish, array.device)
    return wish._replace(place=place)


def _as_dtype(dtype: Any, library: Library) -> Any:
    if library.namespace is not None and type(dtype).__module__.startswith(library.name):
        dtype = next((name for name, own in vars(library.namespace).items() if own is dtype), dtype)
    return _native.as_dtype(dtype)


def made_from(to: Any, dtype: Any, device: Any, copy: Any, stream: Any) -> Wish:
    if copy is not None and type(copy) is not bool:
        raise TypeError(f"copy must be True, False or None, not {copy!r}")
    library = libraries.meant_by(to)
    wish = Wish(library, None, dtype if dtype is None else _as_dtype(dtype, library), copy, stream)
    if wish.dtype is not None and not library.rules.has_dtype(wish.dtype):
        raise TypeError(f"dtype: {library.name} has no {wish.dtype}")
    if device is not None:
        wish = _with_device(wish, device)
    elif libraries.is_array(to):
        wish = _like(wish, to)
    is_possible = library.rules.has_host if wish.place == HOST else library.rules.has_gpu
    if wish.place is not None and not is_possible():
        where = "the host" if wish.place == HOST else "a GPU"
        raise ValueError(f"device: {library.name} cannot have an array on {where} here")
    return wish
