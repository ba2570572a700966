"""The one way to open a container, for convert(), prefetch() and bridge()."""

import collections
import contextlib
import copy
import dataclasses
import functools
import operator
import types
from collections.abc import Callable, Mapping
from typing import Any

from interop._arrays import objects
from interop._arrays.objects import Attribute, Opened

Opener = Callable[[Any], Opened | None]


def _dict(keys: Any, values: list[Any]) -> dict[Any, Any]:
    return dict(zip(keys, values))  # noqa: B905 - the check would be a tenth of a small conversion


def _or_dict(form: Any, values: list[Any]) -> Any:
    """Rebuilds a mapping, or else gives a dict.

    Some mappings, such as an .npz file, cannot be made anew, or change what they are given.
    """
    make, keys, get = form
    items = _dict(keys, values)
    with contextlib.suppress(Exception):
        made = make(items)
        if all(type(get(made, key)) is type(value) for key, value in items.items()):
            return made
    return items


def _is_from(package: str, cls: type) -> bool:
    return any(str(each.__module__).startswith(package) for each in cls.__mro__)


def _filled(shell: Any, put: Any, items: dict[Any, Any]) -> Any:
    made = shell.empty()
    for key, value in items.items():
        put(made, key, value)
    return made


def _open_tensor_dict(batch: Any) -> Opened:
    """Opens a TensorDict or a tensorclass. One with a device would move the results back there."""
    (shell := batch.empty()).clear_device_()
    get: Any
    put: Any
    if isinstance(batch, Mapping):  # it iterates over its rows
        keys, get, put = list(batch.keys()), operator.getitem, operator.setitem
    else:
        keys = [Attribute(each.name) for each in dataclasses.fields(batch)]
        keys, get, put = [key for key in keys if hasattr(batch, key)], getattr, setattr
    make = functools.partial(_filled, shell, put)
    plain = tuple(str(key) if type(key) is Attribute else key for key in keys)
    return keys, [get(batch, key) for key in plain], _or_dict, (make, plain, get)


def _packed(form: Any, values: list[Any]) -> Any:
    return form[0]._make([values[0], form[1], *values[1:]])


def _open_packed(sequence: Any) -> Opened:
    """Opens torch's PackedSequence, whose batch_sizes must stay on the host as they are."""
    data, sizes, *indices = sequence
    names = [*map(Attribute, sequence._fields)]
    return [names[0], *names[2:]], [data, *indices], _packed, (type(sequence), sizes)


def _places_in(graph: Any) -> list[tuple[Any, str]]:
    return [(store, key) for store in graph.stores for key in store]


def _graph(shell: Any, values: list[Any]) -> Any:
    for (store, key), value in zip(_places_in(made := copy.copy(shell)), values, strict=True):
        store[key] = value
    return made


def _open_graph(graph: Any) -> Opened:
    """Opens a PyG graph, whose attributes are in a store for each type of node and edge."""
    places = _places_in(shell := copy.copy(graph))
    values = [store[key] for store, key in places]
    for store, key in places:
        store[key] = 0  # so that the form holds no array. None would take the key out
    return [Attribute(key) for _, key in places], values, _graph, shell


def _open_mapping(mapping: Any, open_registered: Opener) -> Opened:
    keys = tuple(mapping)
    values = [mapping[key] for key in keys]
    for name, inner in objects.attributes_of(mapping).items():
        is_storage = isinstance(inner, dict) and len(inner) == len(keys)
        if is_storage and all(inner.get(k) is v for k, v in zip(keys, values, strict=True)):
            names, *rest = objects.opened(mapping)
            return [Attribute() if each == name else each for each in names], *rest  # type: ignore[return-value]
    return open_registered(mapping) or (
        keys,
        values,
        _or_dict,
        (type(mapping), keys, operator.getitem),
    )


def _is_record(cls: type) -> bool:
    is_declared = dataclasses.is_dataclass(cls) or hasattr(cls, "__attrs_attrs__")
    return is_declared or issubclass(cls, types.SimpleNamespace | collections.UserList)


def open_special(value: Any) -> Opened | None:
    cls = type(value)
    if hasattr(cls, "from_tensordict") or (
        issubclass(cls, Mapping) and _is_from("tensordict.", cls)
    ):
        return _open_tensor_dict(value)
    if hasattr(cls, "batch_sizes") and issubclass(cls, tuple) and _is_from("torch.", cls):
        return _open_packed(value)
    if hasattr(cls, "stores") and _is_from("torch_geometric.", cls):
        return _open_graph(value)
    return None


def opened(value: Any, open_registered: Opener, is_array: Callable[[Any], bool]) -> Opened | None:
    """Takes apart what is no array. None if it is no container, and holds no array either.

    `open_registered` opens a container that was registered with an array library.
    """
    cls = type(value)
    if cls is dict:
        keys = tuple(value)
        return keys, list(value.values()), _dict, keys
    if cls is list or cls is tuple:
        return range(len(value)), list(value), operator.call, cls
    if special := open_special(value):
        return special
    if isinstance(value, objects.COLLECTIONS):
        return objects.opened(value)
    if isinstance(value, Mapping):
        return _open_mapping(value, open_registered)
    if registered := open_registered(value):
        return registered
    if _is_record(cls):
        return objects.opened(value)
    # JAX's keys and pandas' tables have arrays inside them too.
    is_whole = hasattr(cls, "__array__") or hasattr(cls, "__array_interface__")
    return objects.opened(value) if not is_whole and objects.holds(value, is_array) else None
