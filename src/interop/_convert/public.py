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
    """Give an array, or any nesting of arrays, in another library, device or dtype.

    Memory is shared unless that could change a result. You may write to a copy's source as soon as
    the call returns.

    Args:
        data: An array or a sparse matrix, or containers and objects that hold them. What holds no
            array passes through.
        to: "numpy", "torch", "cupy", "jax", "numba", or "interop" for Buffers. Also a module with
            `from_dlpack`, an array API namespace, or an array, which gives its device too.
        dtype: For one array, its new type. In a container, a floating type is for floating arrays
            and 8-bit integers, and an integer type for integers, which must fit. A mapping such as
            `{"int16": "float32"}` says anything else.
        device: "cpu", "cuda", "cuda:1", or a library's own device. Without it, data stays where it
            is if the library can have it there, but host data goes to JAX's default device. Pinned
            memory counts as the host's.
        copy: True always copies. False shares, or raises `BufferError`.
        stream: The stream on which you will use the results. By default, the library's current one.

    Returns:
        The same containers, with ordinary arrays of that library in them.

    Examples:
        >>> batch = {"pixels": numpy.uint8([1, 2]), "name": "cats"}
        >>> interop.convert(batch, "numpy", dtype="float32")
        {'pixels': array([1., 2.], dtype=float32), 'name': 'cats'}
    """
    if _targets is None:
        _load()
    return _batches.convert(data, _targets.made_from(to, dtype, device, copy, stream))


def prefetch(
    batches: Iterable[Any], to: Any, *, device: Any = None, dtype: Any = None, depth: int = 2
) -> Any:
    """Convert each batch of a loop, and upload it while the GPU works on the one before.

    Args:
        batches: A `DataLoader`, or any iterable. It runs on the caller's thread.
        to: The library, as for `convert`.
        device: As for `convert`. By default, the current GPU if the library can use one.
        dtype: As for `convert`.
        depth: The most batches to read ahead, where the program cannot tell that it happens.

    Returns:
        An iterable of what `convert(batch, to, copy=True)` gives. Each batch is ready on the stream
            that is current when it is taken. A `DataLoader` stays one, and any other source keeps
            its attributes.

    Examples:
        >>> for batch in interop.prefetch([numpy.arange(2), numpy.arange(3)], "interop"):
        ...     print(batch.shape)
        (2,)
        (3,)
    """
    from interop._convert import prefetching, targets

    if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
        raise TypeError(f"batches must be iterable, not a {type(batches).__name__}")
    if operator.index(depth) < 1:
        raise ValueError(f"depth must be at least 1, not {depth}")
    return prefetching.around(batches, targets.made_from(to, dtype, device, True, None), depth)
