"""What we replace in Numba to hear of its hand-overs."""

import functools
import sys
from contextlib import ExitStack
from typing import Any

from interop._arrays.geometry import Span, span_of
from interop._intercept import exports
from interop._intercept.hooks import Export, InterceptHooks
from interop._util.imports import when_imported
from interop._util.patching import replace
from interop.adapters.numba import flavours, memory, private


def _intercept_arguments(undo: ExitStack, arrays: Any, original: Any) -> None:
    """A launch reads a tensor through torch's C interface, and never calls its __dlpack__."""

    @functools.wraps(original)
    def to_view(obj: Any, stream: Any = 0, *args: Any, **kwargs: Any) -> Any:
        make = functools.partial(original, obj, stream, *args, **kwargs)
        if "torch" in exports.intercepted and isinstance(obj, sys.modules["torch"].Tensor):
            return exports.report("torch", obj, exports.ARGUMENT, {"stream": stream}, make)
        return make()

    replace(undo, arrays, original.__name__, to_view)


def _intercept_flavour(undo: ExitStack, flavour: str, _module: object) -> None:
    names = private.of(flavour)
    if cls := names.array_base.get():
        exports.intercept_interface(undo, "numba", cls)
    if names.argument_view.applies and (found := names.argument_view.get()):
        _intercept_arguments(undo, *found)


def _intercept(undo: ExitStack) -> None:
    for flavour, entrance in flavours.ENTRANCES.items():
        when_imported(entrance, functools.partial(_intercept_flavour, undo, flavour), undo)


def _span(export: Export) -> Span:
    array = export.array
    return span_of(memory.address(array), array.shape, array.strides, array.dtype.itemsize)


HOOKS = InterceptHooks(
    intercept_exports=_intercept,
    is_on_gpu=lambda export: 0 not in export.array.shape,
    span=_span,
)
