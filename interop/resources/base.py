"""The class that every memory resource derives from."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, Self

from interop import _native

_METHODS = ("allocate", "deallocate", "trim")


def _guarded(method: Callable[..., Any]) -> Callable[..., Any]:
    """A collection inside the method must not call back into a resource that holds a lock."""

    @functools.wraps(method)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        _native.pause_tasks()
        try:
            result = method(*args, **kwargs)
            # The caller's stream is recorded even if allocate() did not pass it on.
            stream = kwargs.get("stream")
            if (
                stream is not None
                and type(result) is _native.Buffer
                and result.is_device_accessible
            ):
                result.set_deallocation_stream(stream)
            return result
        finally:
            _native.resume_tasks()

    guarded.only_queues = True  # type: ignore[attr-defined]
    return guarded


class MemoryResource(_native.ResourceBase):
    """A source of memory.

    A subclass defines `allocate(size, *, stream=None)`, which returns
    `Buffer.from_handle(ptr, size, mr=self, stream=stream)`, and
    `deallocate(ptr, size, *, stream=None)`. It may define `trim()`, and overrides the attributes
    below to say what it serves. If it says nothing, each pointer is looked up.
    """

    _has_python_methods = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in _METHODS:
            method = getattr(cls, name)
            if method is not getattr(_native.ResourceBase, name):
                cls._has_python_methods = True
            if isinstance(method, FunctionType) and not hasattr(method, "only_queues"):
                setattr(cls, name, _guarded(method))

    def __new__(cls, *_args: Any, **_kwargs: Any) -> Self:
        # Here, so that a subclass need not call super().__init__().
        self = super().__new__(cls)
        _native.ResourceBase.__init__(self)
        return self

    def __init__(self) -> None:
        pass

    device_id: int | None = None
    """The GPU that it serves, if it is tied to one."""
    is_host_accessible: bool = False
    is_device_accessible: bool = False
    is_stream_ordered: bool = False
    """Whether `deallocate` may be called while work on its `stream` still uses the block."""
