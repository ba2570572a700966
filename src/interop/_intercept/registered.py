"""The hand-overs of a library from register_adapter(), of which we know only the array types."""

import functools
from contextlib import ExitStack

from interop import _native
from interop._arrays import dlpack
from interop._arrays.geometry import Span, span_of
from interop._intercept import exports
from interop._intercept.hooks import Export, InterceptHooks
from interop._registry.record import Adapter


def _intercept(adapter: Adapter, undo: ExitStack) -> None:
    for cls in adapter.arrays:
        exports.intercept_capsules(undo, adapter.name, cls, "__dlpack__", None)
        if hasattr(cls, "__cuda_array_interface__"):
            exports.intercept_interface(undo, adapter.name, cls)


def _span(export: Export) -> Span:
    """Finds an export's bytes from what the consumer is told, since wrap() would order streams.

    Empty on the host.
    """
    if export.protocol == exports.CAI:
        import numpy as np

        told = export.result
        itemsize = np.dtype(told["typestr"]).itemsize
        return span_of(told["data"][0] or 0, told["shape"], told.get("strides"), itemsize)
    kind, *layout = _native.describe_capsule(export.result)
    return span_of(*layout) if kind in dlpack.ON_GPU else (0, 0)


def hooks_for(adapter: Adapter) -> InterceptHooks:
    return InterceptHooks(
        functools.partial(_intercept, adapter),
        is_on_gpu=lambda export: bool(_span(export)[1]),
        span=_span,
        writer=lambda array, _device: adapter.stream_of(array),
    )
