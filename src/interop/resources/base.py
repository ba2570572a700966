"""The class that every memory resource derives from."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, Self

from interop import _native
from interop._util.cleanup import pausing_releases

_METHODS = {"allocate", "deallocate", "trim"}


def _recording_stream(allocate: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps allocate(), so that the caller's stream is recorded even if that did not pass it on."""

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
    """A source of memory. Subclass it to write your own.

    - `allocate` returns `Buffer.from_handle(ptr, size, mr=self, stream=stream)`. It hands that
      Buffer over, so keep no view of it. Raise `MemoryError` when there is no room.
    - `deallocate` is called once for each block, on any thread, with an `interop.Stream` whose
      context is current, or None for host memory.
    - `trim` is optional. So are the attributes: if they say nothing, each pointer is looked up.
    - To build on another resource, take its block with `release()`, and return it with that
      resource's `deallocate`. A built-in resource takes back only blocks given up in this way.

    Attributes:
        device_id: The GPU that it serves, if any.
        is_host_accessible: Whether the host can use its memory.
        is_device_accessible: Whether a GPU can.
        is_stream_ordered: Whether a block may come back while work on the stream still uses it.
            Otherwise it comes back idle.

    Examples:
        >>> class Arena(interop.MemoryResource):
        ...     is_host_accessible, blocks = True, {}
        ...
        ...     def allocate(self, size, *, stream=None):
        ...         block = numpy.empty(size, "uint8")
        ...         self.blocks[block.ctypes.data] = block
        ...         return interop.Buffer.from_handle(block.ctypes.data, size, mr=self)
        ...
        ...     def deallocate(self, ptr, size, *, stream=None):
        ...         del self.blocks[ptr]
        >>> with interop.empty((2, 3), "float32", mr=Arena()):
        ...     len(Arena.blocks)
        1
        >>> Arena.blocks
        {}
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
