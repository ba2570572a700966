"""convert() and prefetch(). Importing this imports no array library."""

import operator
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypedDict, TypeVar, Unpack, overload

from interop._native import Buffer

if TYPE_CHECKING:
    from interop._convert.prefetching import Prefetcher
    from interop.adapters.types import CuPyArray, JaxArray, NDArray, Tensor


class _Array(Protocol):
    def __dlpack_device__(self) -> Any: ...


class _Options(TypedDict, total=False):
    dtype: Any
    device: Any
    copy: bool | None
    stream: Any


_Like = TypeVar("_Like", bound=_Array)

_shortcuts: dict[Any, Callable[[Any], Any]] = {}


def _in_general(data: Any, to: Any, options: tuple[Any, ...], key: Any) -> Any:
    from interop._convert import batches, nesting, shortcuts, wish

    wanted = wish.made_from(to, *options)
    result = batches.converted(nesting.Nest(data, "data"), wanted)
    if key and key not in _shortcuts and (shortcut := shortcuts.like(data, options[1], wanted)):
        _shortcuts[key] = shortcut
    return result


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
    """`data` with each of its arrays and sparse matrices as one of the library `to`.

    `data` may be any nesting of mappings, lists, tuples and dataclasses. What is no array passes
    through. `to` is a library's name or module, an array API namespace, or an array, which also
    gives the device. Without `device`, data stays where it is if the library can have it there.

    Memory is shared wherever it can be, with the promises of `wrap`. `copy=True` always copies,
    and `copy=False` raises `BufferError` in place of a copy. The results are ready on `stream`, or
    on the library's current one. A tensor that leaves torch is detached.
    """
    key = None
    if dtype is None and copy is None and stream is None and type(to) in (str, ModuleType):
        key = (type(data), to) if device is None else (type(data), to, type(device), str(device))
        if shortcut := _shortcuts.get(key):
            try:
                if (result := shortcut(data)) is not None:
                    return result
            except (BufferError, TypeError, ValueError):  # it cannot be taken as it is
                pass
    return _in_general(data, to, (dtype, device, copy, stream), key)


def prefetch(
    batches: Iterable[Any], to: Any, *, device: Any = None, dtype: Any = None, depth: int = 2
) -> "Prefetcher":
    """The batches as `convert` gives them, each ready on the current stream when it is taken.

    Another thread reads and uploads up to `depth` batches ahead, so `batches` may reuse its arrays
    for the next one. Without `device` they go to the current GPU, if the library can use one. An
    error reaches the loop in its turn, and leaving the loop frees what was read ahead.
    """
    from interop._convert import prefetching, wish

    if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
        raise TypeError(f"batches must be iterable, not a {type(batches).__name__}")
    if operator.index(depth) < 1:
        raise ValueError(f"depth must be at least 1, not {depth}")
    return prefetching.Prefetcher(batches, wish.made_from(to, dtype, device, None, None), depth)
