"""What convert() needs of a library, beyond wrapping and exporting its arrays."""

from collections.abc import Callable
from typing import Any, NamedTuple

from interop import _native
from interop._native import Buffer, Stream

HOST = -1
"""As a place. Any other is a GPU's number."""

Reader = Callable[[Any, Stream], Any]
"""Given an array and the stream that will upload it, what to upload in its place."""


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


def place_of_buffer(buffer: Buffer) -> int:
    """Pinned memory counts as the host's, and managed memory as a GPU's."""
    is_on_gpu = buffer.__dlpack_device__()[0] in (2, 13)
    return buffer.device_id if is_on_gpu and buffer.device_id is not None else HOST


class Conversions(NamedTuple):
    has_host: Callable[[], bool] = lambda: True
    has_gpu: Callable[[], bool] = lambda: True
    splits_host: bool = False
    """Whether it can have several devices on the host, which to_device() moves between."""
    has_dtype: Callable[[Any], bool] = lambda _: True
    narrowed: Callable[[Any], Any] = lambda dtype: dtype
    """The dtype that it would hold such values in."""
    place_of: Callable[[Any], int | None] = lambda array: place_of_buffer(_native.wrap(array))
    """None for an array that has no memory, or has it in several places."""
    leaving: Callable[[Any], tuple[Any, bool]] = lambda array: (array, False)
    """An array with the same values that wrap() takes, and whether that is a copy."""
    host_values: Callable[[Any], Any] = lambda _: None
    """A NumPy array on its memory, if it is a plain array that no stream can be writing."""
    shares_host: bool = False
    """Whether its export makes a host array of all memory that the host can read."""
    cast: Callable[[Any, Any], Any] | None = None
    """Always a new array, where the first one is."""
    take_to_cast: Callable[[Buffer], Any] | None = None
    """If its export would refuse some of what `cast` takes."""
    convert_own: Callable[[Any, int | None, Any, bool | None, Any], Any] | None = None
    """For (its own array, a place, a dtype, copy, a stream): the result if the library itself must
    make it, and otherwise None."""
    reader_for: Callable[[Any], Reader | None] = lambda _: None
    """For a source of batches of one of its types: what prefetch() first does to each array."""
    is_sparse: Callable[[Any], bool] = lambda _: False
    """Of the objects that have the type of its arrays."""
    sparse: Callable[[], SparseRules] | None = None
