"""What protect() needs of a library whose hand-overs are intercepted."""

from collections.abc import Callable
from typing import Any, NamedTuple

from interop._arrays.geometry import Span
from interop._intercept.hooks import Export
from interop._protect.kept import Kept
from interop._registry.features import Feature


class ProtectHooks(NamedTuple):
    # As the producer.
    keep: Callable[[Export, Span], Kept] | None = None
    """Keeps the memory for consumers that never say when they have finished."""
    hold: Callable[[Any], object] | None = None
    """If an array can be given other memory: what keeps the memory that it has now, or None."""
    refusal: str | None = None
    """Why no hand-over of this version can be protected."""

    # As the consumer.
    guard_interface: Callable[[Export], Any] | None = None
    """Gives the dictionary to pass on, in place of the usual guard."""
    guard_capsule: Callable[[Export, int], Any] | None = None
    """Gives the capsule to pass on, in place of the usual guard."""
    native_path: str | None = None
    """Part of the path of the shared library from which it asks for other libraries' arrays."""
    patch: Callable[[], None] | None = None
    """Patches what protect() needs beyond the exports."""


PROTECT = Feature("protect", ProtectHooks())
