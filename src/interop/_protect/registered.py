"""The hand-overs of a library from register_adapter(), of which we know only the array types."""

import functools
import sys
import weakref
from contextlib import ExitStack
from typing import Any

from interop import _native
from interop._intercept import exports
from interop._native import Buffer
from interop._protect.kept import Kept
from interop._protect.spans import span_of
from interop._registry.record import Adapter, Export, HandOvers, Span

_ON_GPU = (2, 13)  # DLPack's CUDA and managed memory


def _hear(adapter: Adapter, undo: ExitStack) -> None:
    for cls in adapter.arrays:
        exports.hear_capsules(undo, adapter.name, cls, "__dlpack__", None)
        if hasattr(cls, "__cuda_array_interface__"):
            exports.hear_interface(undo, adapter.name, cls)


def _span(export: Export) -> Span:
    """From what the consumer is told, since wrap() would order streams. Empty on the host."""
    if export.protocol == exports.CAI:
        import numpy as np

        told = export.result
        itemsize = np.dtype(told["typestr"]).itemsize
        return span_of(told["data"][0] or 0, told["shape"], told.get("strides"), itemsize)
    kind, *layout = _native.describe_capsule(export.result)
    return span_of(*layout) if kind in _ON_GPU else (0, 0)


class _Ending:
    """Holds an array that the program has dropped, and runs its finalizer when we let go."""

    def __init__(self, array: Any, finalize: Any) -> None:
        self._array, self._finalize = array, finalize

    def __del__(self) -> None:
        if self._finalize:
            self._finalize(self._array)


_kept: dict[int, tuple[Span, Buffer]] = {}  # by the array's id


@functools.cache
def _put_off_ends(cls: Any) -> None:
    """Only the array is known to keep its memory, so its own end has to wait for the consumers."""
    finalize = getattr(cls, "__del__", None)

    # Globals may be gone while the interpreter ends.
    def end(array: Any, take: Any = _kept.pop, is_exiting: Any = sys.is_finalizing) -> None:
        if (entry := take(id(array), None)) and not is_exiting():
            if not weakref.getweakrefcount(array):  # which could bring it back
                return _native.set_owner(entry[1], _Ending(array, finalize))
            _native.wait_for_users(entry[1], True)
        if finalize:
            finalize(array)

    cls.__del__ = end


class _KeptPastItsEnd(Kept):
    """Its Buffer holds the array only during a hand-over, and once the array has ended."""

    def __init__(self, adapter: Adapter, export: Export, span: Span) -> None:
        self._adapter, self._array, self._span = adapter, export.array, span
        cls: Any = type(export.array)
        _put_off_ends(cls)
        entry = _kept.get(id(export.array))
        super().__init__(entry[1] if entry and entry[0] == span else self._begin())

    def _begin(self) -> Buffer:
        buffer = _native.import_pointer(
            *self._span,
            None,
            "uint8",
            readonly=False,
            owner=self._span,  # anything but the array
            on_host=False,
            producer=self._adapter.stream_of(self._array),
            stream=None,
        )
        _kept[id(self._array)] = self._span, buffer
        return buffer

    def __enter__(self) -> Buffer:
        _native.set_owner(self.buffer, self._array)
        return self.buffer

    def __exit__(self, *_: object) -> None:
        if not _native.drop_owner(self.buffer):  # that block is the graph's now
            _native.roam(self._begin())


def hand_overs(adapter: Adapter) -> HandOvers:
    return HandOvers(
        hear=functools.partial(_hear, adapter),
        is_on_gpu=lambda export: bool(_span(export)[1]),
        span=_span,
        keep=functools.partial(_KeptPastItsEnd, adapter),
        writer=lambda array, _device: adapter.stream_of(array),
    )
