"""Stops all freeing before the interpreter and the libraries take themselves apart."""

import atexit
import weakref

from interop import _native


def stop_freeing_at_exit() -> None:
    # Exit handlers run last-in, first-out. Numba destroys its streams from weakref's handler, so
    # have that one registered before ours.
    weakref.finalize(_native, int).detach()
    atexit.register(_native.shut_down)
