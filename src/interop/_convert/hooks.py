"""What convert() needs of a library, beyond wrapping and exporting its arrays."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from interop import _native
from interop._arrays.objects import Opened
from interop._native import Buffer, Stream
from interop._registry.features import Feature

HOST = -1
"""The host, as a place. Any other is a GPU's number."""


Form = tuple[tuple[int, ...], Any, tuple[int, ...] | None, int]
"""A compact array's shape, dtype, strides (None for C order) and bytes."""


class Sparse(NamedTuple):
    """A sparse matrix, taken apart."""

    format: str
    """csr, csc or coo."""
    shape: tuple[int, ...]
    values: Any
    indices: tuple[Any, ...]
    """For coo, one array for each axis. Otherwise the indices, sorted and with no repeats, and
    then where each row or column starts."""
    is_copy: bool = False
    is_matrix: bool = False
    """Its `*` is the matrix product."""


class SparseRules(NamedTuple):
    split: Callable[[Any], Sparse]
    join: Callable[[Sparse], Any]
    """From parts that are the library's own arrays."""


class Placer(NamedTuple):
    """How to make arrays of a library whose arrays never change.

    It takes no memory that could, and fills its own.
    """

    default_place: Callable[[], int]
    put: Callable[[Any, int | None], Any]
    """From a NumPy array that nothing else has. With no place, the array is free to move."""
    take: Callable[[Buffer, int | None], Any]
    """On the Buffer's own memory."""
    copy: Callable[[Any], Any]
    order_after: Callable[[Any, int], None]
    """Makes the stream with that handle wait for the array's values."""


class Reading(NamedTuple):
    """How to go through one pass of a source."""

    read: Callable[[], tuple[Any, Callable[[], None] | None]]
    """Gives the next batch, and what to call when the program takes that."""
    most_ahead: int = 0
    as_written: Callable[[Any, Stream], Any] | None = None
    """If the host has written each batch and never will again: for (an array, the stream that is to
    upload it), what to upload without waiting for any other stream."""


class Loaders(NamedTuple):
    """What prefetch() needs of a library that has loaders of its own."""

    is_loader: Callable[[Any], bool]
    dressed: Callable[[Any, Callable[[Any], Any], Callable[[Any], Any], Any], Any]
    """For (a loader, what prefetches one, what converts a batch on the host, what makes the same
    again from a loader): another of its class, whose loops are prefetched."""
    start: Callable[[Any], Iterator[Any]]
    """Stands for iter()."""
    reading: Callable[[Any, Iterator[Any]], Reading]
    is_watched: Callable[[], bool]
    """Whether a framework is following the position of some loader."""
    random_state: Callable[[], bytes]


class ConvertHooks(NamedTuple):
    """What `convert` and `prefetch` need of a library, beyond wrapping and exporting its arrays.

    Give one to `register_adapter`. A *place* is a GPU's number, or -1 for the host.

    Examples:
        >>> hooks = interop.ConvertHooks(has_dtype=lambda dtype: dtype.kind in "iuf")
    """

    has_host: Callable[[], bool] = lambda: True
    """Whether it can have arrays on the host."""
    has_gpu: Callable[[], bool] = lambda: True
    """Whether it can have arrays on a GPU."""
    has_dtype: Callable[[Any], bool] = lambda _: True
    """Whether it has this NumPy dtype."""
    narrowed: Callable[[Any], Any] | None = None
    """The dtype that it would hold such values in."""
    heeds_readonly: bool = False
    """Whether it refuses to write to read-only memory, which can then be shared with it."""
    place_of: Callable[[Any], int | None] = lambda array: _native.facts(_native.wrap(array))[0]
    """None for an array that has no memory, or has it in several places."""
    is_traced: Callable[[Any], bool] = lambda _: False
    """Whether an array stands for one whose place is not known yet."""

    # As the source.
    leaving: Callable[[Any, bool], tuple[Any, bool]] | None = None
    """For (an array, whether a gradient may be dropped): one with the same values that wrap()
    takes, and whether that is a copy."""
    is_plain: Callable[[Any], bool] = lambda _: True
    """Whether its values are all that there is to an array."""

    # As the target.
    allocate: Callable[[Form, int, Any], tuple[Any, Any]] | None = None
    """For ((shape, dtype, strides or None, bytes), a place, a stream or None): a new array from
    the library's own allocator, and its address or itself."""
    placer: Placer | None = None
    convert_own: Callable[[Any, int | None, Any, bool | None, Any], Any] | None = None
    """For (its own array, a place, a dtype, copy, a stream): the result if the library itself must
    make it, and otherwise None."""
    device_named: Callable[[int], Any] | None = None
    """If objects move to its devices by their to()."""

    cast: Callable[[Any, Any], Any] | None = None
    """Always a new array, where the first one is."""
    extremes: Callable[[Any], tuple[Any, Any]] = lambda array: (
        array.min().item(),
        array.max().item(),
    )
    """Of an array that is not empty, as Python's numbers."""
    open: Callable[[Any], Opened | None] = lambda _: None
    """For a container that was registered with the library."""
    is_sparse: Callable[[Any], bool] | None = None
    """Of the objects that have the type of its arrays."""
    sparse: Callable[[], SparseRules] | None = None
    loaders: Callable[[], Loaders] | None = None
    remaker: Callable[[Any], Callable[[Any], Any]] | None = None
    """For an array that is not plain: a picklable function that makes its like from a plain one."""


CONVERT = Feature("convert", ConvertHooks())
