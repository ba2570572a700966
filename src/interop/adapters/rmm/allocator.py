"""RMM: its memory resources for us, and ours for it."""

import contextlib
import functools
from typing import Any

import rmm
from rmm.pylibrmm.stream import Stream as RmmStream

from interop import _native
from interop._allocator.hooks import AllocatorHooks
from interop._native import Stream
from interop.resources.foreign import ForeignResource

# For each GPU: the resource that we gave RMM, and the one that it had.
_replaced: dict[int, tuple[Any, Any]] = {}


class RmmResource(ForeignResource):
    """Draws on an RMM resource, which must have been made for the current GPU."""

    def __init__(self, mr: Any) -> None:
        super().__init__(None)
        self._mr = source = mr
        while hasattr(source, "get_upstream"):
            source = source.get_upstream()
        names = ("Managed", "Pinned", "System", "SamHeadroom")
        self.is_host_accessible = any(name in type(source).__name__ for name in names)

    def _take(self, size: int, stream: Stream) -> tuple[int, Any]:
        with _native.StreamContext(stream):
            return self._mr.allocate(size, RmmStream(stream)), None

    def _give_back(self, ptr: int, size: int, _block: Any, _home: Stream, stream: Stream) -> None:
        with _native.StreamContext(stream):
            self._mr.deallocate(ptr, size, RmmStream(stream))


def install(_provider: object, undo: contextlib.ExitStack) -> None:
    """Replaces RMM's resource for the current GPU, since RMM would start CUDA on any other.

    It follows the default one.
    """
    device, theirs = _native.current_device(), rmm.mr.get_current_device_resource()
    if device in _replaced and _replaced[device][0] is theirs:
        return
    ours = rmm.mr.CallbackMemoryResource(
        functools.partial(_native.allocate_for_rmm, device),
        functools.partial(_native.deallocate_for_rmm, device),
    )
    rmm.mr.set_current_device_resource(ours)
    _replaced[device] = ours, theirs
    undo.callback(_restore, device)


def _restore(device: int) -> None:
    ours, theirs = _replaced.pop(device)
    if rmm.mr.get_per_device_resource(device) is ours:
        rmm.mr.set_per_device_resource(device, theirs)


def uninstall() -> None:
    for device in list(_replaced):
        _restore(device)


def _as_resource(mr: Any) -> RmmResource | None:
    return RmmResource(mr) if isinstance(mr, rmm.mr.DeviceMemoryResource) else None


HOOKS = AllocatorHooks(install=install, uninstall=uninstall, as_resource=_as_resource)
