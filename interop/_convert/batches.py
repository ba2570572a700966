"""Converts all the arrays of a nest, and says which one failed."""

from collections.abc import Callable, Sequence
from typing import Any

from interop._convert import dense, libraries, packing, sparse
from interop._convert.nesting import Nest
from interop._convert.wish import Wish


def each_of(nest: Nest, arrays: Sequence[Any], work: Callable[[int, Any], Any]) -> list[Any]:
    results: list[Any] = []
    try:
        for index, array in enumerate(arrays):
            results.append(work(index, array))
    except Exception as error:
        name = nest.name_of(len(results))
        results.clear()  # the traceback would keep their memory
        for kind in (BufferError, TypeError, ValueError):
            if isinstance(error, kind):
                raise kind(f"cannot convert {name}: {error}") from error
        error.add_note(f"while converting {name}")
        raise
    return results


def one(array: Any, wish: Wish) -> Any:
    if source := libraries.of_sparse(array):
        return sparse.convert(array, source, wish)
    return dense.convert(array, wish)


def converted(nest: Nest, wish: Wish) -> Any:
    packed, share = packing.uploaded(nest.arrays, wish), wish.library.share

    def work(index: int, array: Any) -> Any:
        if index in packed:
            return share(packed[index], stream=wish.stream)
        return one(array, wish)

    return nest.rebuilt(each_of(nest, nest.arrays, work))
