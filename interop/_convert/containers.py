"""Opens one container, and says how to build its like from other values."""

import collections
import contextlib
import copy
import dataclasses
import json
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

Builder = Callable[[list[Any]], Any]


def _as_item(key: Any) -> str:
    return f"[{json.dumps(key, ensure_ascii=False) if isinstance(key, str) else repr(key)}]"


def _as_attribute(key: Any) -> str:
    return f".{key}"


class Opened(NamedTuple):
    keys: Sequence[Any]
    values: list[Any]
    build: Builder
    """It needs nothing more of the container, which may have changed by then."""
    spell: Callable[[Any], str] = _as_item


def _filling(shell: Any, keys: Sequence[Any], put: Callable[[Any, Any, Any], None]) -> Builder:
    def build(values: list[Any]) -> Any:
        for key, value in zip(keys, values, strict=True):
            put(shell, key, value)
        return shell

    return build


def _or_dict(keys: Sequence[Any], build: Builder, get: Any = operator.getitem) -> Builder:
    """Some mappings, such as an .npz file, cannot be made anew, or change what they are given."""

    def build_or_dict(values: list[Any]) -> Any:
        items = dict(zip(keys, values, strict=True))
        with contextlib.suppress(Exception):
            made = build(values)
            if all(type(get(made, key)) is type(value) for key, value in items.items()):
                return made
        return items

    return build_or_dict


def _is_from(package: str, cls: type) -> bool:
    return any(str(each.__module__).startswith(package) for each in cls.__mro__)


def is_tensor_dict(cls: type) -> bool:
    return _is_from("tensordict.", cls)


def _emptied(batch: Any) -> Any:
    """A TensorDict or a tensorclass. One with a device would move the results back there."""
    shell = batch.empty()
    shell.clear_device_()
    return shell


def _open_mapping(mapping: Any) -> Opened:
    keys, cls = list(mapping.keys()), type(mapping)  # a TensorDict iterates over its rows
    values = [mapping[key] for key in keys]
    # A copy of any other may share its items with the original.
    if isinstance(mapping, dict | collections.UserDict):
        try:
            fill = _filling(copy.copy(mapping), keys, operator.setitem)
            fill(values)
            return Opened(keys, values, fill)
        except (TypeError, NotImplementedError):  # it is frozen
            pass
    if is_tensor_dict(cls):
        fill = _filling(_emptied(mapping), keys, operator.setitem)
        return Opened(keys, values, _or_dict(keys, fill))
    return Opened(keys, values, _or_dict(keys, lambda new: cls(dict(zip(keys, new, strict=True)))))


def _open_packed(sequence: Any) -> Opened:
    """torch's PackedSequence, whose batch_sizes must stay on the host as they are."""
    cls, sizes, names = type(sequence), sequence.batch_sizes, sequence._fields
    data, _, *indices = sequence
    return Opened(
        [names[0], *names[2:]],
        [data, *indices],
        lambda new: cls._make([new[0], sizes, *new[1:]]),
        _as_attribute,
    )


def _open_graph(graph: Any) -> Opened:
    """torch_geometric's, whose attributes are in a store for each type of node and edge."""
    shell = copy.copy(graph)
    places = [(store, key) for store in shell.stores for key in store]
    fill = _filling(shell, places, lambda _, at, value: operator.setitem(at[0], at[1], value))
    values = [store[key] for store, key in places]
    return Opened([key for _, key in places], values, fill, _as_attribute)


def opened(value: Any) -> Opened | None:
    """None for what is no container."""
    cls = type(value)
    if isinstance(value, Mapping):
        return _open_mapping(value)
    if isinstance(value, list):
        places = range(len(value))
        return Opened(places, list(value), _filling(copy.copy(value), places, operator.setitem))
    if isinstance(value, tuple):
        if hasattr(cls, "batch_sizes") and _is_from("torch.", cls):
            return _open_packed(value)
        if hasattr(cls, "_make"):
            return Opened(cls._fields, list(value), cls._make, _as_attribute)
        return Opened(range(len(value)), list(value), cls)
    if dataclasses.is_dataclass(cls):
        names = [each.name for each in dataclasses.fields(cls) if hasattr(value, each.name)]
        if hasattr(cls, "from_tensordict"):  # its fields are kept in a TensorDict
            fill = _or_dict(names, _filling(_emptied(value), names, setattr), getattr)
        else:
            fill = _filling(copy.copy(value), names, object.__setattr__)
        return Opened(names, [getattr(value, name) for name in names], fill, _as_attribute)
    if hasattr(cls, "stores") and _is_from("torch_geometric.", cls):
        return _open_graph(value)
    return None
