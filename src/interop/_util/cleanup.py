"""When nothing may be freed: inside defer_cleanup(), in a forked child, and at exit."""

import atexit
import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

from interop import _native

_P = ParamSpec("_P")
_R = TypeVar("_R")


@contextlib.contextmanager
def defer_cleanup() -> Iterator[None]:
    """Open a with-block in which no thread frees memory or takes the fence. Such blocks nest.

    A graph capture needs it only where interop cannot hear of that: if it begins before interop's
    first use of the GPU, or on a machine other than x86-64 unless torch or CuPy makes it.

    Examples:
        >>> buffer = interop.empty(8, "uint8")
        >>> with interop.defer_cleanup():
        ...     del buffer  # it is freed after the block
    """
    deferral = _native.Deferral()
    try:
        yield
    finally:
        deferral.end()


def pausing_releases(method: Callable[_P, _R]) -> Callable[_P, _R]:
    """Wraps a method so that no release runs inside it.

    A collection inside a method must not call back into an object that holds its lock.
    """

    @functools.wraps(method)
    def paused(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        return _native.call_paused(method, args, kwargs)

    return paused


def at_the_end_of(value: object, action: Callable[..., object], *arguments: Any) -> None:
    """Calls `action` once `value` has gone, but not in a forked child, which has only a copy."""
    pid = os.getpid()

    def in_this_process() -> None:
        if os.getpid() == pid:
            action(*arguments)

    weakref.finalize(value, in_this_process).atexit = False


def stop_freeing_at_exit() -> None:
    # Exit handlers run last-in, first-out. Numba destroys its streams from weakref's handler, so
    # have that one registered before ours.
    weakref.finalize(_native, int).detach()
    atexit.register(_native.shut_down)
