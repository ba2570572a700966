"""Calls a function on copies of its caller's containers, and passes on what it changes in them."""

import dataclasses
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from interop._arrays import objects
from interop._bridge import trees
from interop._convert import batches, targets


@dataclasses.dataclass(frozen=True)
class _Given:
    """Stands for one of the call's arrays or containers."""

    index: int


def copies(arrays: Sequence[Any], library: str, device: Any = None) -> list[Any]:
    target = targets.made_from(library, None, device, True, None).but(may_detach=True)
    return batches.converted(arrays, target, False, lambda _: "an array of a bridged function")


def _contents(container: Any) -> list[Any]:
    keys, values, _, _ = objects.opened(container)
    return [tuple(keys), *values]


def _is_same(before: list[Any], after: list[Any]) -> bool:
    return before[0] == after[0] and all(map(operator.is_, before[1:], after[1:]))


def _change(container: Any, given: dict[int, _Given]) -> tuple[Any, Any]:
    """Gives a container its new items and attributes."""
    items: Any = dict.items(container) if isinstance(container, dict) else ()
    if isinstance(container, list):
        items = enumerate(container)
    parts = [*items], [*objects.attributes_of(container).items()]
    if sum(map(len, parts)) < len(_contents(container)) - 1:
        raise TypeError(
            f"a bridged function changed a {type(container).__name__} among its arguments, which "
            "was a copy of the caller's. Return the new values"
        )
    return tuple({key: given.get(id(value), value) for key, value in part} for part in parts)  # type: ignore[return-value]


def call(
    function: Callable[..., Any], outline: trees.Outline, arrays: Sequence[Any]
) -> tuple[trees.Outline, list[Any]]:
    """Gives the outline and the arrays of its result and its changes, for finish()."""
    (args, keywords), built = trees.join(outline, arrays)
    changeable = [(at, x, _contents(x)) for at, x in enumerate(built) if type(x) is not tuple]
    result, changes = function(*args, **keywords), []
    for index, container, before in changeable:
        if not _is_same(before, _contents(container)):
            given = {id(each): _Given(at) for at, each in enumerate([*arrays, *built])}
            changes.append((_Given(index), *_change(container, given)))
    split = trees.Split((result, *changes))
    return split.outline, split.arrays


def has_changes(outline: trees.Outline) -> bool:
    return len(outline.parts) > 1


def constants_of_result(outline: trees.Outline) -> list[Any]:
    return [x for x in trees.constants(outline) if x is not None and type(x) is not _Given]


def finish(arguments: trees.Split, outline: trees.Outline, results: Iterable[Any]) -> Any:
    """Changes the caller's containers as the function did their copies, and gives its result."""
    result, *changes = trees.join(outline, results)[0]
    for place, *parts in changes:
        given, container = (
            [*arguments.arrays, *arguments.originals],
            arguments.originals[place.index],
        )
        items, attributes = (
            {key: given[x.index] if type(x) is _Given else x for key, x in part.items()}
            for part in parts
        )
        if isinstance(container, list):
            container[:] = items.values()
        elif isinstance(container, dict):
            base: Any = next(each for each in objects.COLLECTIONS if isinstance(container, each))
            base.clear(container)
            for key, value in items.items():
                base.__setitem__(container, key, value)
        objects.attributes_of(container).clear()
        objects.attributes_of(container).update(attributes)
    return result
