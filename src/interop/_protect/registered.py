"""Keeps the arrays of a library from register_adapter() alive for their consumers."""

import functools
import sys
import weakref
from typing import Any

from interop import _native
from interop._arrays.geometry import Span
from interop._intercept.hooks import Export
from interop._native import Buffer
from interop._protect.hooks import ProtectHooks
from interop._protect.kept import Kept
from interop._registry.record import Adapter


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
    """Makes the end of such an array wait for its consumers, since only the array is known to keep
    its memory.
    """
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
    """What keeps an array whose end is put off.

    Its Buffer holds the array only during a hand-over, and once the array has ended.
    """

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


def hooks_for(adapter: Adapter) -> ProtectHooks:
    return ProtectHooks(keep=functools.partial(_KeptPastItsEnd, adapter))
