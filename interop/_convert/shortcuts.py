"""Quicker ways for the commonest calls with one array, which a loop makes at every step."""

from collections.abc import Callable
from typing import Any

import numpy as np

from interop import _native
from interop._convert import libraries
from interop._convert.wish import GPU_NAME, Wish
from interop.resources.default import default_resource

Shortcut = Callable[[Any], Any]
"""It gives None for an array that has to go the general way."""

# A class of the program's own is not kept alive.
_LASTING = {"numpy", "cupy", "torch", "numba", "jax", "jaxlib", "interop"}


def _sharing(library: libraries.Library) -> Shortcut:
    share, serves_host = library.share, library.rules.shares_host

    def shared(array: Any) -> Any:
        buffer = _native.wrap(array)
        return share(buffer, stream=None) if serves_host or not buffer.is_host_accessible else None

    return shared


def _uploading(wish: Wish, gpu: int | None) -> Shortcut:
    """`gpu` is None for the current one."""
    share, narrowed = wish.library.share, wish.library.rules.narrowed

    def uploaded(array: Any) -> Any:
        buffer = _native.wrap(array)
        if buffer.is_device_accessible or narrowed(array.dtype) != array.dtype:
            return None
        there = _native.current_device(gpu)
        moved = buffer.copy(order="K", stream=wish.stream_on(there), mr=default_resource(there))
        return share(moved, stream=None)

    return uploaded


def like(array: Any, device: Any, wish: Wish) -> Shortcut | None:
    """For later calls with this type of array, which name only the library and perhaps `device`."""
    library, package = wish.library, type(array).__module__.partition(".")[0]
    if not library.adapter or package not in _LASTING or not libraries.is_array(array):
        return None
    if type(array) is np.ndarray and device is None and not library.rules.has_host():
        return _uploading(wish, None)
    if type(array) is np.ndarray and (name := GPU_NAME.fullmatch(str(device))):
        return _uploading(wish, wish.place if name["number"] else None)
    source = libraries.of_array(array)
    is_shared = device is None and source and source.name != library.name
    return _sharing(library) if is_shared else None
