"""convert() and prefetch(). Importing this imports no array library."""

import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypedDict, TypeVar, Unpack, overload

from interop._native import Buffer

if TYPE_CHECKING:
    from interop._util.array_types import CuPyArray, JaxArray, NDArray, Tensor


class _Array(Protocol):
    def __dlpack_device__(self) -> Any: ...


class _Options(TypedDict, total=False):
    dtype: Any
    device: Any
    copy: bool | None
    stream: Any


_Like = TypeVar("_Like", bound=_Array)

# These two import NumPy, and so are loaded by the first call.
_targets: Any = None
_batches: Any = None


def _load() -> None:
    global _batches, _targets
    from interop._convert import batches, targets

    _batches, _targets = batches, targets


@overload
def convert(data: _Array, to: Literal["torch"], **options: Unpack[_Options]) -> "Tensor": ...
@overload
def convert(data: _Array, to: Literal["numpy"], **options: Unpack[_Options]) -> "NDArray[Any]": ...
@overload
def convert(data: _Array, to: Literal["jax"], **options: Unpack[_Options]) -> "JaxArray": ...
@overload
def convert(data: _Array, to: Literal["cupy"], **options: Unpack[_Options]) -> "CuPyArray": ...
@overload
def convert(data: _Array, to: Literal["interop"], **options: Unpack[_Options]) -> Buffer: ...
@overload
def convert(data: _Array, to: _Like, **options: Unpack[_Options]) -> _Like: ...
@overload
def convert(data: object, to: object, **options: Unpack[_Options]) -> Any: ...
def convert(
    data: Any,
    to: Any,
    *,
    dtype: Any = None,
    device: Any = None,
    copy: bool | None = None,
    stream: Any = None,
) -> Any:
    """`data` with each of its arrays and sparse matrices as an ordinary one of the library `to`.

    `data` may be any nesting of containers and objects. What holds no array passes through. `to` is
    a library's name or module, an array API namespace, or an array, which also gives the device.
    Without `device`, data stays where it is if the library can have it there, but host data goes to
    JAX's default device.

    In a container, a floating `dtype` is for floating arrays and 8-bit integers, and an integer one
    for integers, which must fit. A mapping such as `{"int16": "float32"}` says anything else.

    Memory is shared unless that could change a result. `copy=True` always copies, and `copy=False`
    shares or raises `BufferError`. You may write a copy's source when the call returns. The results
    are ready on `stream`, or on the library's current one.
    """
    if _targets is None:
        _load()
    return _batches.convert(data, _targets.made_from(to, dtype, device, copy, stream))


def prefetch(
    batches: Iterable[Any], to: Any, *, device: Any = None, dtype: Any = None, depth: int = 2
) -> Any:
    """The same batches as `convert(batch, to, copy=True)` gives, uploaded beside the GPU's work.

    Without `device` they go to the current GPU, if the library can use one. Each is ready on the
    stream that is current when it is taken. The source runs on the caller's thread, and is read up
    to `depth` batches ahead where that cannot be seen. A `DataLoader` stays one, and any other
    source keeps its attributes.
    """
    from interop._convert import prefetching, targets

    if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
        raise TypeError(f"batches must be iterable, not a {type(batches).__name__}")
    if operator.index(depth) < 1:
        raise ValueError(f"depth must be at least 1, not {depth}")
    return prefetching.around(batches, targets.made_from(to, dtype, device, True, None), depth)
