"""What an op needs of Numba."""

from typing import Any

from interop._native import Stream
from interop._ops.hooks import OpHooks
from interop.adapters.numba import (
    ADAPTER,
    device_of,
    element_type,
    flavours,
    gpu_of,
    memory,
    private,
    stream_of,
)


def is_ordered_on(array: Any, stream: Stream | None) -> bool:
    return stream is not None and stream_of(array).handle == stream.handle


def empty_like(array: Any, shape: Any, dtype: Any) -> Any:
    flavour = flavours.of(array)
    element_type(flavour, dtype)
    with gpu_of(flavour, device_of(array)):
        return private.of(flavour).device_array.get()(shape, dtype, stream=array.stream)


HOOKS = OpHooks(ADAPTER, empty_like, address=memory.address, is_ordered_on=is_ordered_on)
