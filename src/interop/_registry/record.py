"""All that interop knows of one array library."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

from interop._convert.hooks import Conversions
from interop._native import Buffer, Stream
from interop._registry.private import PrivateNames

Span = tuple[int, int]
"""An array's lowest address, and how many bytes it reaches from there."""


class Route(NamedTuple):
    """How to wrap one type. The native importer, if there is one, is asked first."""

    importer: Callable[[Any, Any], Buffer] | None
    native: object = None
    reader: Callable[[Any], Buffer] | None = None
    """For copy_from(), where that takes more than wrap() does."""


class Bare(NamedTuple):
    """An array that is ready on an op's stream, and whose library answers for its life."""

    owner: Any
    handle: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    """None if it is C-contiguous."""
    dtype: Any

    @property
    def is_c_contiguous(self) -> bool:
        return self.strides is None


class Export(NamedTuple):
    """One hand-over that a library makes by itself."""

    producer: str
    array: Any
    plain: Any
    """`array`, or another on its memory that wrap() takes."""
    protocol: str
    options: Mapping[str, Any]
    """The keywords of __dlpack__, with `stream` always among them."""
    result: Any
    """The producer's capsule or dictionary."""
    consumer: str | None
    """Known only where the library asks from Python code of its own."""


class HandOvers(NamedTuple):
    """What protect() and the checker need, to follow the library's own hand-overs."""

    hear: Callable[[ExitStack], None]
    """Patches its exports, so that they go through _protect/exports.py until the stack closes."""

    # As the producer.
    is_on_gpu: Callable[[Export], bool]
    """False for an empty array too."""
    span: Callable[[Export], Span]
    keep: Callable[[Export, Span], Any]
    """A Kept, for consumers that never say when they have finished."""
    plain: Callable[[Any], Any] | None = None
    writer: Callable[[Any, int], Any] | None = None
    """For (an array, its GPU): the stream that has its latest work, if that can change."""
    is_being_written: Callable[[Any], bool] | None = None
    """For arrays that are written once: whether the work that makes this one is not over."""
    hides_stream: bool = False
    """Its arrays can be ordered only through their capsules."""
    hold: Callable[[Any], object] | None = None
    """If an array can be given other memory: what keeps the memory that it has now, or None."""

    # As the consumer. Each gives what to pass on, in place of the usual guard.
    guard_interface: Callable[[Export], Any] | None = None
    guard_capsule: Callable[[Export, int], Any] | None = None

    protect: Callable[[], None] | None = None
    """Patches what protect() needs beyond the exports."""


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
    allocator: Callable[[], Any] | None = None
    """Gives an object with any of check_not_too_late(), install(provider, undo),
    uninstall(), empty_cache(), own_pools() and own_blocks()."""
    arrays: tuple[type, ...] = ()
    """Those given to register_adapter(). Their hand-overs are followed in a general way."""
    private_names: Callable[[], Iterable[PrivateNames]] = tuple
    refusal: str | None = None
    """Why wrap() takes no array of this version."""
    conversions: Callable[[], Conversions] = Conversions

    # Streams.
    keep_stream: Callable[[Any, int, int], object] | None = None
    """For (the object that gave a handle, the handle, its GPU): what keeps it alive, or None."""
    current_stream: Callable[[int], Any] | None = None
    ignores_named_stream: bool = False
    """When it reads the CUDA Array Interface."""
    native_path: str | None = None
    """Part of the path of the shared library from which it asks for other libraries' arrays."""

    # Graph captures.
    announce_captures: Callable[[], None] | None = None
    is_capturing: Callable[[int], bool] | None = None
    """On this thread, in a way that the core cannot see."""
    hides_captures: Callable[[], bool] | None = None
    """Whether it may be capturing on streams that it does not show."""

    # For protect() and the checker.
    hand_overs: HandOvers | None = None
    watch: Callable[[ExitStack], None] | None = None
    """Until the stack closes, tells the checker of its blocks and what its operations touch."""
    kineto: str | None = None
    """The shared library that has its copy of that profiler, which keeps CUPTI from us."""
    unseen: str | None = None
    """What the checker cannot see of it."""
    leases_blocks: bool = False
    """Its pool is hidden, so the checker takes an array's end for the free of its block."""

    # For ops.
    stream_of: Callable[[Any], Stream | None] = lambda _: None
    empty_like: Callable[[Any, Any, Any], Any] | None = None
    empty_in_order: Callable[[Any, Any, Any, Any], Any] | None = None
    """Likewise, given also the order of the axes in memory. Without it, a view is exported."""
    number_like: Callable[[Any, Any, Any], Any] | None = None
    """For (an array, a number, a dtype), if the library traces: an array of no axes."""
    address: Callable[[Any], int] | None = None
    """Spares a new array from being wrapped."""
    is_ordered_on: Callable[[Any, Any], bool] = lambda _array, _stream: False
    """Whether the library's next work on the array follows the op's stream by itself."""
    describe: Callable[[Any, int], Bare | None] | None = None
    """For a library that captures graphs."""
    note_write: Callable[[Any], None] = lambda _: None
    on_stream: Callable[[Callable[..., Any], Stream], Callable[..., Any]] | None = None
    """Gives a body that runs with the stream current in the library."""
    call_op: Callable[..., Any] | None = None
    """For a library that traces or differentiates."""
    is_traced: Callable[[Any], bool] | None = None
    """For a library that must be the one to call an op, wherever such an array is an input."""
    meet_op: Callable[[Callable[..., Any]], None] | None = None
    """Is told of each function that its compiler should call and not read."""
