"""When nothing may be freed: inside defer_cleanup(), and once the interpreter is ending."""

import atexit
import contextlib
import weakref
from collections.abc import Iterator

from interop import _native


@contextlib.contextmanager
def defer_cleanup() -> Iterator[None]:
    """No thread frees memory or takes a context fence until the outermost such block ends.

    Put it around a graph capture on a stream that interop has never been shown.
    """
    _native.begin_deferral()
    try:
        yield
    finally:
        _native.end_deferral()


def stop_freeing_at_exit() -> None:
    # Exit handlers run last-in, first-out. Numba destroys its streams from weakref's handler, so
    # have that one registered before ours.
    weakref.finalize(_native, int).detach()
    atexit.register(_native.shut_down)
