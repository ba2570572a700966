"""Converts all the arrays of a nest, and says which one failed."""

import copy
import operator
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from interop._arrays import objects
from interop._convert import dense, libraries, sparse
from interop._convert.copies import Copies, Later
from interop._convert.libraries import KNOWN
from interop._convert.nesting import Nest
from interop._convert.targets import Target

# A step that follows a copy may need a temporary, so no more than this waits at once.
_MOST_WAITING = 256 << 20


def raise_about(name: str, error: Exception) -> NoReturn:
    for kind in (BufferError, TypeError, ValueError):
        if isinstance(error, kind):
            raise kind(f"cannot convert {name}: {error}") from error
    error.add_note(f"while converting {name}")
    raise error


def _moved_by_itself(value: Any, target: Target) -> Any:
    """Has an object move itself, and does the rest of its conversion."""
    made, hooks = value, target.library.hooks
    if objects.holds(value, libraries.is_convertible):
        nest = Nest(value, f"a {type(value).__name__}")
        results = converted(
            nest.arrays,
            target.but(place=None) if hooks.device_named else target,
            True,
            nest.name_of,
        )
        if not all(map(operator.is_, results, nest.arrays)):
            made = nest.rebuilt(results)
    elif not hooks.device_named:
        raise TypeError(f"a {type(value).__name__} does not show its arrays. Take them out first")
    if not hooks.device_named or (place := target.named_place()) is None:
        return made
    made = copy.copy(made) if made is value and not hasattr(value, "__del__") else made
    moved = target.call(made.to, hooks.device_named(place))
    return made if moved is None else moved


def _one(array: Any, target: Target, is_nested: bool, copies: Copies) -> Any:
    if source := libraries.of_sparse(array):
        return sparse.convert(array, source, target, is_nested)
    if not libraries.is_array(array) and libraries.moves_itself(array):
        return _moved_by_itself(array, target)
    return dense.convert(array, target, is_nested, copies)


def converted(
    arrays: Sequence[Any], target: Target, is_nested: bool, name_of: Callable[[int], str]
) -> list[Any]:
    results: list[Any] = []
    waiting: list[int] = []
    copies, index, last = Copies(target), 0, len(arrays) - 1
    try:
        for index, array in enumerate(arrays):
            source = KNOWN.get(type(array))
            if source and not (source.hooks.is_sparse and source.hooks.is_sparse(array)):
                result = dense.convert(array, target, is_nested, copies)
            else:
                result = _one(array, target, is_nested, copies)
            results.append(result)
            if type(result) is Later:
                waiting.append(index)
            if index == last or copies.bytes >= _MOST_WAITING:
                while waiting:
                    index = waiting.pop()
                    results[index] = dense.settled(results[index], copies)
                if copies.waiting:
                    copies.run()
    except Exception as error:
        results, result, copies = [], None, Copies(target)  # the traceback would keep their memory
        traceback.clear_frames(error.__traceback__)
        raise_about(name_of(index), error)
    return results


def convert(data: Any, target: Target, name: str = "data") -> Any:
    if type(data) in KNOWN:
        return converted((data,), target, False, lambda _: name)[0]
    nest = Nest(data, name, libraries.moves_itself)
    return nest.rebuilt(converted(nest.arrays, target, nest.is_nested, nest.name_of))
