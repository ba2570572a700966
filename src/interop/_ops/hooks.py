"""What an op needs of a library."""

from collections.abc import Callable
from typing import Any, NamedTuple

from interop import _native
from interop._native import Buffer
from interop._registry import exporting
from interop._registry.features import Feature
from interop._registry.record import Adapter
from interop.resources.default import resource_like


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


def buffer_like(array: Any, shape: Any, dtype: Any) -> Buffer:
    buffer = _native.wrap(array)
    return _native.empty(shape, dtype, stream=buffer.deallocation_stream, mr=resource_like(buffer))


class OpHooks(NamedTuple):
    adapter: Adapter
    empty_like: Callable[[Any, Any, Any], Any] = buffer_like
    """For (an array, a shape, a dtype): a new array of the library, on the same device."""
    empty_in_order: Callable[[Any, Any, Any, Any], Any] | None = None
    """Likewise, given also the order of the axes in memory. Without it, a view is exported."""
    number_like: Callable[[Any, Any, Any], Any] | None = None
    """For (an array, a number, a dtype), if the library traces: an array of no axes."""
    address: Callable[[Any], int] | None = None
    """Gives a new array's address, which spares it from being wrapped."""
    is_ordered_on: Callable[[Any, Any], bool] = lambda _array, _stream: False
    """Whether the library's next work on the array follows the op's stream by itself."""
    describe: Callable[[Any, int], Bare | None] | None = None
    """For (an array, the op's GPU), if the library captures graphs."""
    note_write: Callable[[Any], None] = lambda _: None
    call_op: Callable[..., Any] | None = None
    """Calls the op, for a library that traces or differentiates."""
    is_traced: Callable[[Any], bool] | None = None
    """Whether an input obliges the library to be the one that calls the op."""
    register_function: Callable[[Callable[..., Any]], None] | None = None
    """Is told of each function that its compiler should call and not read."""
    operator_for: Callable[..., Any] | None = None
    """Gives the library's own operator that a call becomes."""


FOR_BUFFERS = OpHooks(exporting.BUFFERS)
"""Also for arrays that we know only by their protocols."""
OPS = Feature("ops", FOR_BUFFERS)
