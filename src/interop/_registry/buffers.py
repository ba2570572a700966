"""What an op needs of a library, for a caller with Buffers or with arrays that we do not know."""

from typing import Any

from interop import _native
from interop._native import Buffer, Stream
from interop._registry.record import Adapter
from interop.resources.default import resource_like

_PINNED = 3


def stream_of(array: Any) -> Stream | None:
    buffer = _native.wrap(array)
    is_on_host = buffer.is_host_accessible and buffer.__dlpack_device__()[0] <= _PINNED
    return None if is_on_host else buffer.deallocation_stream


def empty_like(array: Any, shape: Any, dtype: Any) -> Buffer:
    buffer = _native.wrap(array)
    return _native.empty(shape, dtype, stream=buffer.deallocation_stream, mr=resource_like(buffer))


ADAPTER = Adapter(
    "interop",
    route_for=lambda _: None,
    export=lambda buffer, _: buffer,
    can_share=lambda _: True,
    copy_for=lambda buffer, stream: (buffer.copy(stream=stream), stream),
    stream_of=stream_of,
    empty_like=empty_like,
)
