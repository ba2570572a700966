"""The class that every memory resource derives from."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, Self

from interop import _native
from interop._util.cleanup import pausing_releases

_METHODS = {"allocate", "deallocate", "trim"}


def _recording_stream(allocate: Callable[..., Any]) -> Callable[..., Any]:
    """The caller's stream is recorded even if allocate() did not pass it on."""

    @functools.wraps(allocate)
    def recording(*args: Any, **kwargs: Any) -> Any:
        buffer, stream = allocate(*args, **kwargs), kwargs.get("stream")
        if stream is not None and type(buffer) is _native.Buffer and buffer.is_device_accessible:
            buffer.set_deallocation_stream(stream)
        return buffer

    return recording


def _new_members(cls: type) -> dict[str, Any]:
    """What the class and its mixins define, as opposed to what it inherits from a resource."""
    found: dict[str, tuple[type, Any]] = {}
    for base in reversed(cls.__mro__):
        found.update((name, (base, member)) for name, member in vars(base).items())
    return {
        name: member
        for name, (base, member) in found.items()
        if base is cls or not issubclass(base, _native.ResourceBase)
    }


class MemoryResource(_native.ResourceBase):
    """A source of memory.

    A subclass defines `allocate(size, *, stream=None)`, which returns
    `Buffer.from_handle(ptr, size, mr=self, stream=stream)`, and
    `deallocate(ptr, size, *, stream=None)`. It may define `trim()`. It says what it serves in
    `is_host_accessible`, `is_device_accessible` and `device_id`; if it says nothing, each pointer
    is looked up. `is_stream_ordered` says that `deallocate` may be called while work on its
    `stream` still uses the block.
    """

    _has_python_methods = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__module__.startswith("interop.") and not _METHODS & set(vars(cls)):
            return
        for name, member in _new_members(cls).items():
            cls._has_python_methods |= name in _METHODS
            if isinstance(member, FunctionType) and not name.startswith("__"):
                method = _recording_stream(member) if name == "allocate" else member
                setattr(cls, name, pausing_releases(method))
            elif type(member) is property and member.fget:
                setattr(cls, name, member.getter(pausing_releases(member.fget)))

    def __new__(cls, *_args: Any, **_kwargs: Any) -> Self:
        # Here, so that a subclass need not call super().__init__().
        self = super().__new__(cls)
        _native.ResourceBase.__init__(self)
        return self

    def __init__(self) -> None:
        pass

    device_id: int | None = None
    is_host_accessible: bool = False
    is_device_accessible: bool = False
    is_stream_ordered: bool = False
