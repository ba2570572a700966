"""What we replace in CuPy to hear of its captures and hand-overs."""

from contextlib import ExitStack
from operator import attrgetter

import cupy

from interop._arrays.geometry import Span, span_of
from interop._intercept import captures, exports
from interop._intercept.hooks import Export, InterceptHooks
from interop.adapters.cupy import private, streams


def announce_captures() -> None:
    for cls in streams.classes() if private.capture_methods.get() else ():
        captures.announce(cls, "begin_capture", "end_capture", attrgetter("ptr"))


def _intercept(undo: ExitStack) -> None:
    exports.intercept_capsules(undo, "cupy", cupy.ndarray, "__dlpack__", None)
    exports.intercept_capsules(undo, "cupy", cupy.ndarray, "toDlpack", -1)
    exports.intercept_interface(undo, "cupy", cupy.ndarray)


def _span(export: Export) -> Span:
    array = export.array
    return span_of(array.data.ptr, array.shape, array.strides, array.dtype.itemsize)


HOOKS = InterceptHooks(
    intercept_exports=_intercept,
    is_on_gpu=lambda export: 0 not in export.array.shape,
    span=_span,
    writer=lambda _array, device: streams.current_stream(device),
    announce_captures=announce_captures,
)
