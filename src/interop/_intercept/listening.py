"""Starts listening to each library, whenever the program imports it."""

from contextlib import ExitStack

from interop._intercept import exports
from interop._intercept.hooks import INTERCEPT
from interop._registry import lookup
from interop._registry.record import Adapter

_patches = ExitStack()
failures: dict[str, Exception] = {}
"""Why a library's exports could not be patched."""


def _intercept(adapter: Adapter) -> None:
    if hooks := INTERCEPT.of(adapter.name):
        exports.intercepted[adapter.name] = hooks
        try:
            hooks.intercept_exports(_patches)
        except Exception as error:
            failures[adapter.name] = error
            raise


def listen(listener: exports.Listener) -> None:
    """Adds a listener.

    `listener` gets each export, and returns the capsule or dictionary to pass on. Those that
    interop itself asks for are left out.
    """
    exports.listeners.append(listener)
    if len(exports.listeners) == 1:
        lookup.for_each("see the hand-overs", _intercept, _patches)
        lookup.load_with_their_libraries(lookup.gpu_libraries())


def stop(listener: exports.Listener) -> None:
    """Removes a listener. After the last one, the libraries get their own exports back."""
    exports.listeners.remove(listener)
    if not exports.listeners:
        _patches.close()
