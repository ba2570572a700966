"""CuPy's streams."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import cupy

from interop import _native
from interop._native import Stream
from interop.adapters.cupy import private

current_stream = cupy.cuda.get_current_stream


def _external(stream: Any) -> Any:
    if private.has_from_external:
        return cupy.cuda.Stream.from_external(stream)
    external = cupy.cuda.ExternalStream(stream.__cuda_stream__()[1])
    external._interop_stream = stream
    return external


def _owns_handle(stream: Any) -> bool:
    """Whether the stream owns its handle.

    An ExternalStream, or one made by from_external(), does not.
    """
    if not isinstance(stream, cupy.cuda.Stream):
        return False
    if not private.has_from_external:
        return True
    return bool(private.lender) and getattr(stream, private.lender, None) is None


def convert_stream(stream: Stream) -> Any:
    if stream.handle == 1:
        return cupy.cuda.Stream.null
    with cupy.cuda.Device(stream.device_id):
        return _external(stream)


def keeper(source: Any, handle: int, device: int) -> Any:
    for stream in (source, current_stream(device)):
        if _owns_handle(stream) and stream.ptr == handle:
            return stream
    return None


def is_capturing(device: int) -> bool:
    stream = current_stream(device)
    return stream.ptr > 1 and _native.is_capturing(stream, device)


@functools.lru_cache(256)
def _stream_with(handle: int) -> Any:
    if handle == 1:
        return cupy.cuda.Stream.null
    return _external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))


def classes() -> list[Any]:
    names = "Stream", "ExternalStream"  # CuPy 14 deprecates the second
    return [getattr(cupy.cuda, name) for name in names if hasattr(cupy.cuda, name)]


def add_stream_protocol() -> None:
    """Gives streams `__cuda_stream__`, which CuPy 13 lacks."""
    for cls in classes():
        if not hasattr(cls, "__cuda_stream__"):
            cls.__cuda_stream__ = lambda self: (0, self.ptr)


def _call_on(body: Callable[..., Any], stream: Stream, /, *args: Any, **kwargs: Any) -> Any:
    before = current_stream()
    try:
        with _stream_with(stream.handle):
            return body(stream, *args, **kwargs)
    finally:
        before.use()  # the end of a with-block forgets a stream that was set with use()


def _call_in_graph(body: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a function in a capture, with its temporaries kept for the graph.

    CuPy's pool would give a temporary to another array, though each replay writes it.
    """
    from interop.adapters.cupy import allocator

    with cupy.cuda.using_allocator(allocator.allocate):
        return body(*args, **kwargs)


def on_stream(body: Callable[..., Any], stream: Stream) -> Callable[..., Any]:
    if stream.handle != 1 and _native.is_capturing(stream, stream.device_id):
        body = functools.partial(_call_in_graph, body)
    is_current = (current_stream(stream.device_id).ptr or 1) == stream.handle
    return body if is_current else functools.partial(_call_on, body)
