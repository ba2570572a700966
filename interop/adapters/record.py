"""All that interop knows of one array library."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from interop._native import Buffer, Stream


class Route(NamedTuple):
    """How to wrap one type. The native importer, if there is one, is asked first."""

    importer: Callable[[Any, Any], Buffer] | None
    native: object = None
    reader: Callable[[Any], Buffer] | None = None
    """For copy_from(), where that takes more than wrap() does."""


@dataclass(frozen=True, slots=True)
class Adapter:
    name: str
    route_for: Callable[[type], Route | None]
    """None for a type of the library that is not its array."""
    export: Callable[[Buffer, Any], Any]
    can_share: Callable[[Buffer], bool]
    copy_for: Callable[[Buffer, Any], tuple[Buffer, Any]]
    """A copy that `export` takes, and the stream to export it on."""
    export_like: Callable[[Buffer, Any, Any, bool | None], Any] | None = None
    """Where the result depends on the array that to_like() was given."""
    keep_stream: Callable[[Any, int, int], object] | None = None
    """For (the object that gave a handle, the handle, its GPU): what keeps it alive, or None."""

    allocator: Callable[[], Any] | None = None
    """Gives an object with any of check_not_too_late(), install(provider, undo),
    uninstall(), empty_cache(), own_pools() and own_blocks()."""

    # For ops.
    stream_of: Callable[[Any], Stream | None] = lambda _: None
    empty_like: Callable[[Any, Any, Any], Any] | None = None
    address: Callable[[Any], int] | None = None
    """Spares a new array from being wrapped."""
    is_ordered_on: Callable[[Any, Any], bool] = lambda _array, _stream: False
    """Whether the library's next work on the array follows the op's stream by itself."""
    describe: Callable[[Any, int], Any] | None = None
    """For a library that captures graphs: an eager.Bare, or None."""
    note_write: Callable[[Any], None] = lambda _: None
    call_op: Callable[..., Any] | None = None
    """For a library that traces or differentiates."""
