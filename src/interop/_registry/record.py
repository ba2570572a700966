"""What every feature needs of a library: its arrays and its streams."""

from collections.abc import Callable
from typing import Any, NamedTuple

from interop._native import Buffer, Stream


class Route(NamedTuple):
    """How to wrap one type. The native importer, if there is one, is asked first."""

    importer: Callable[[Any, Any], Buffer] | None
    native: object = None
    reader: Callable[[Any], Buffer] | None = None
    """For copy_from(), where that takes more than wrap() does."""


class Adapter(NamedTuple):
    name: str
    route_for: Callable[[type], Route | None]
    """None for a type of the library that is not its array."""
    export: Callable[[Buffer, Any], Any]
    can_share: Callable[[Buffer], bool]
    copy_for: Callable[[Buffer, Any], tuple[Buffer, Any]]
    """A copy that `export` takes, and the stream to export it on."""
    export_like: Callable[[Buffer, Any, Any, bool | None], Any] | None = None
    """Where the result depends on the array that to_like() was given."""
    arrays: tuple[type, ...] = ()
    """The types given to register_adapter(). Our own adapters have none."""

    stream_of: Callable[[Any], Stream | None] = lambda _: None
    """The stream of the library's next work on an array. None on the host."""
    current_stream: Callable[[int], Any] | None = None
    on_stream: Callable[[Callable[..., Any], Stream], Callable[..., Any]] | None = None
    """Wraps a function, whose first argument is a stream, to run with that current."""
    keep_stream: Callable[[Any, int, int], object] | None = None
    """For (the object that gave a handle, the handle, its GPU): what keeps it alive, or None."""
    ignores_named_stream: bool = False
    """Whether it does so when it reads the CUDA Array Interface."""
    is_capturing: Callable[[int], bool] | None = None
    """Whether it is capturing a graph on this thread, in a way that the core cannot see."""
    hides_captures: Callable[[], bool] | None = None
    """Whether it may be capturing on streams that it does not show."""
