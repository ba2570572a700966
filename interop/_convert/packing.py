"""Uploads many small host arrays in one copy, since each copy has a fixed cost."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from interop import _native
from interop._convert import libraries
from interop._convert.wish import Wish
from interop._native import Buffer
from interop._registry.conversions import HOST
from interop.resources.default import default_resource

_LARGEST, _LARGEST_PACK = 64 << 10, 1 << 20
_ALIGNMENT = 256  # as the GPU's allocators give
_PADDING = bytes(_ALIGNMENT)

Array = np.ndarray[Any, Any]


def _small_views(arrays: Sequence[Any], wish: Wish) -> dict[int, Array]:
    """By index, the values of those that need nothing but an upload."""
    rules = wish.library.rules
    sources = {cls: libraries.with_adapter(cls) for cls in set(map(type, arrays))}

    @functools.cache
    def stays(dtype: Any) -> bool:
        is_plain = dtype.kind in "biufc" and dtype.isnative and rules.has_dtype(dtype)
        return is_plain and rules.narrowed(dtype if wish.dtype is None else wish.dtype) == dtype

    small = {}
    for index, array in enumerate(arrays):
        source = sources[type(array)]
        if not source or (view := source.rules.host_values(array)) is None:
            continue
        if 0 < view.nbytes <= _LARGEST and view.flags.c_contiguous and stays(view.dtype):
            small[index] = view
    return small


def _packs(small: dict[int, Array]) -> Iterator[tuple[bytearray, dict[int, int]]]:
    """The bytes of each pack, and the offset of each array in it."""
    staged, offsets = bytearray(), {}
    for index, array in small.items():
        offsets[index] = len(staged)
        staged += array.tobytes()
        staged += _PADDING[: -len(staged) % _ALIGNMENT]
        if len(staged) > _LARGEST_PACK - _LARGEST:
            yield staged, offsets
            staged, offsets = bytearray(), {}
    if offsets:
        yield staged, offsets


def uploaded(arrays: Sequence[Any], wish: Wish) -> dict[int, Buffer]:
    """By index, those that were worth it. Each pack's memory lasts as long as any of its arrays."""
    if len(arrays) < 2 or wish.copy is False or wish.place == HOST:
        return {}
    if wish.place is None and wish.library.rules.has_host():
        return {}
    small = _small_views(arrays, wish)
    if len(small) < 2:
        return {}
    gpu = wish.destination(HOST)
    buffers = {}
    for staged, offsets in _packs(small):
        pack = _native.wrap(staged).copy(stream=wish.stream_on(gpu), mr=default_resource(gpu))
        for index, offset in offsets.items():
            array = small[index]
            buffers[index] = pack.view(array.dtype, array.shape, offset=offset)
    return buffers
