"""Has libraries tell us of their graph captures, so that no cleanup can meet one."""

import functools
from collections.abc import Callable
from typing import Any

from interop import _native
from interop._intercept.hooks import INTERCEPT
from interop._registry import lookup
from interop._registry.libraries import WITH_OPERATIONS
from interop._registry.record import Adapter

_NOTICE = "_interop_capture_notice"


def announce(cls: type, begin_name: str, end_name: str, handle_of: Callable[[Any], int]) -> None:
    """The notice stays on the object that captures, so it also ends if that is dropped."""
    begin, end = getattr(cls, begin_name), getattr(cls, end_name)

    @functools.wraps(begin)
    def announced_begin(self: Any, *args: Any, **kwargs: Any) -> Any:
        notice = _native.CaptureNotice()
        try:
            result = begin(self, *args, **kwargs)
            notice.begun(handle_of(self))
        except BaseException:
            notice.end()
            raise
        setattr(self, _NOTICE, notice)
        return result

    @functools.wraps(end)
    def announced_end(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return end(self, *args, **kwargs)
        finally:
            if notice := vars(self).pop(_NOTICE, None):
                notice.end()

    setattr(cls, begin_name, announced_begin)
    setattr(cls, end_name, announced_end)


def _intercept(adapter: Adapter) -> None:
    if (hooks := INTERCEPT.of(adapter.name)) and hooks.announce_captures:
        hooks.announce_captures()


def intercept_captures() -> None:
    lookup.for_each("see the graph captures", _intercept)
    lookup.load_with_their_libraries(WITH_OPERATIONS)
