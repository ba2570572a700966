"""convert() and prefetch(). Importing this imports no array library."""

import operator
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypedDict, TypeVar, Unpack, overload

from interop._native import Buffer, wrap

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

# For (the type of an array, `to`): the export, and whether it also serves memory on the host.
_exports: dict[tuple[type, Any], tuple[Callable[[Buffer], Any], bool]] = {}
_SERVES_HOST = {"torch": True, "numpy": True, "cupy": False, "numba": False, "jax": False}


def _in_general(data: Any, to: Any, *options: Any) -> Any:
    from interop._convert import batches, libraries, nesting, wish

    wanted = wish.made_from(to, *options)
    result = batches.converted(nesting.Nest(data, "data"), wanted)
    name, package = wanted.library.name, type(data).__module__.partition(".")[0]
    # A class of the program's own is not kept alive.
    if type(to) in (str, ModuleType) and name in _SERVES_HOST and libraries.is_array(data):
        source = package in (*_SERVES_HOST, "jaxlib", "interop") and libraries.of_array(data)
        if source and source.name != name:
            _exports[type(data), to] = getattr(Buffer, f"to_{name}"), _SERVES_HOST[name]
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
    is_plain = dtype is None and device is None and copy is None and stream is None
    if is_plain and type(to) in (str, ModuleType) and (known := _exports.get((type(data), to))):
        try:
            buffer = wrap(data)
            if known[1] or not buffer.is_host_accessible:
                return known[0](buffer)
        except (BufferError, TypeError, ValueError):  # it cannot be shared as it is
            pass
    return _in_general(data, to, dtype, device, copy, stream)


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
