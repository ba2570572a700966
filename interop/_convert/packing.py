"""Uploads many small host arrays in one copy, since each copy has a fixed cost."""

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

Array = np.ndarray[Any, Any]


def _small_view(array: Any, wish: Wish) -> Array | None:
    """Its values, if all that it needs is an upload."""
    if type(array) is not np.ndarray:
        library = libraries.of_array(array)
        if not library or library.name != "torch" or type(array).__name__ != "Tensor":
            return None
        try:
            # A stream may still be writing a pinned one.
            if not array.is_cpu or _native.wrap(array).is_device_accessible:
                return None
            array = array.numpy()
        except (BufferError, RuntimeError, TypeError):  # it needs grad, or is not NumPy's kind
            return None
    dtype, rules = array.dtype, wish.library.rules
    is_plain = dtype.kind in "biufc" and dtype.isnative and array.flags.c_contiguous
    if not is_plain or not 0 < array.nbytes <= _LARGEST or not rules.has_dtype(dtype):
        return None
    return array if rules.narrowed(dtype if wish.dtype is None else wish.dtype) == dtype else None


def _packs(small: dict[int, Array]) -> Iterator[tuple[dict[int, int], int]]:
    """The offset of each array in the pack, and its size."""
    offsets: dict[int, int] = {}
    size = 0
    for index, array in small.items():
        if size + array.nbytes > _LARGEST_PACK:
            yield offsets, size
            offsets, size = {}, 0
        offsets[index] = size
        size += -(-array.nbytes // _ALIGNMENT) * _ALIGNMENT
    yield offsets, size


def uploaded(arrays: Sequence[Any], wish: Wish) -> dict[int, Buffer]:
    """By index, those that were worth it. Each pack's memory lasts as long as any of its arrays."""
    if len(arrays) < 2 or wish.copy is False or wish.place == HOST:
        return {}
    if wish.place is None and wish.library.rules.has_host():
        return {}
    views = (_small_view(array, wish) for array in arrays)
    small = {index: view for index, view in enumerate(views) if view is not None}
    if len(small) < 2:
        return {}
    gpu = wish.destination(HOST)
    buffers = {}
    for offsets, size in _packs(small):
        staged = bytearray(size)
        for index, offset in offsets.items():
            staged[offset : offset + small[index].nbytes] = small[index].data
        pack = _native.wrap(staged).copy(stream=wish.stream_on(gpu), mr=default_resource(gpu))
        for index, offset in offsets.items():
            buffers[index] = pack.view(small[index].dtype, small[index].shape, offset=offset)
    return buffers
