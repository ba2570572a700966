"""What we replace in CuPy to hear of its captures and hand-overs."""

import functools
from contextlib import ExitStack
from operator import attrgetter
from typing import Any

import cupy

from interop import _native
from interop._intercept import captures, exports
from interop._protect import guards, kept
from interop._protect.spans import span_of
from interop._registry.record import Export, HandOvers, Span
from interop.adapters.cupy import private, streams


def _stream_classes() -> list[Any]:
    names = "Stream", "ExternalStream"  # CuPy 14 deprecates the second
    return [getattr(cupy.cuda, name) for name in names if hasattr(cupy.cuda, name)]


def add_stream_protocol() -> None:
    """CuPy 13 lacks it."""
    for cls in _stream_classes():
        if not hasattr(cls, "__cuda_stream__"):
            cls.__cuda_stream__ = lambda self: (0, self.ptr)


def announce_captures() -> None:
    for cls in _stream_classes() if private.capture_methods.get() else ():
        captures.announce(cls, "begin_capture", "end_capture", attrgetter("ptr"))


def _hear(undo: ExitStack) -> None:
    exports.hear_capsules(undo, "cupy", cupy.ndarray, "__dlpack__", None)
    exports.hear_capsules(undo, "cupy", cupy.ndarray, "toDlpack", -1)
    exports.hear_interface(undo, "cupy", cupy.ndarray)


def _span(export: Export) -> Span:
    array = export.array
    return span_of(array.data.ptr, array.shape, array.strides, array.dtype.itemsize)


def _keep_twin(array: Any) -> kept.Kept:
    twin = cupy.ndarray(array.shape, array.dtype, array.data, array.strides)
    return kept.Kept(_native.wrap(twin))


def _replace_importer() -> None:
    """A view of another library's array holds that array, which may be given other memory."""
    home, original = private.importer.get()

    def array(obj: Any, *args: Any, **kwargs: Any) -> Any:
        view = original(obj, *args, **kwargs)
        bare = view.data.mem
        if type(bare) is not cupy.cuda.UnownedMemory or not (held := guards.memory_of(obj)):
            return view
        owner = guards.Holder(bare, held)
        memory = cupy.cuda.UnownedMemory(bare.ptr, bare.size, owner, bare.device_id)
        pointer = cupy.cuda.MemoryPointer(memory, view.data.ptr - bare.ptr)
        return cupy.ndarray(view.shape, view.dtype, pointer, view.strides)

    exports.forwarders.add(array.__code__)
    home.array = functools.wraps(original)(array)


HAND_OVERS = HandOvers(
    hear=_hear,
    is_on_gpu=lambda export: 0 not in export.array.shape,
    span=_span,
    keep=lambda export, span: kept.until_its_end(export.array, span, _keep_twin),
    writer=lambda _array, device: streams.current_stream(device),
    protect=_replace_importer,
)
