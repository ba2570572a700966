"""Opens an object of a Python class, by its items and its attributes. Its like is made without a
call of the class's own code, which may want other arguments or forbid any change."""

import collections
import contextlib
import enum
import logging
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Opened = tuple[Sequence[Any], list[Any], Callable[[Any, list[Any]], Any], Any]
"""A container's keys and values, and a `build` and `form` for which build(form, values) makes its
like. The form needs nothing more of the container, which may have changed by then."""

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
# Those with items, each before its own base.
COLLECTIONS = collections.OrderedDict, dict, list, tuple, collections.deque, set, frozenset
# Parts of the program, through which anything at all can be reached.
_NOT_DATA = type, types.ModuleType, types.FunctionType, types.MethodType, enum.Enum, logging.Logger


class Attribute(str):
    """An attribute's name, as a key."""

    __slots__ = ()


class _Form(NamedTuple):
    cls: Any
    base: Any
    keys: tuple[Any, ...] | int
    """Of a dict's items, and otherwise their number."""
    names: tuple[str, ...]
    slots: tuple[Any, ...]
    extra: Any
    """A deque's limit, or whether a dict is its own __dict__."""


def _slots_of(value: Any) -> dict[Any, Any]:
    found = {}
    for base in type(value).__mro__:
        if "__slots__" in vars(base) or base is collections.defaultdict:
            for slot in vars(base).values():
                if isinstance(slot, types.MemberDescriptorType):
                    with contextlib.suppress(AttributeError):  # it is not set
                        found[slot] = slot.__get__(value)
    return found


def attributes_of(value: Any) -> dict[str, Any]:
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def _with_items(form: _Form, items: list[Any]) -> Any:
    cls, base = form.cls, form.base
    if base in (tuple, frozenset):
        return base.__new__(cls, items)
    made = base.__new__(cls)
    if isinstance(form.keys, tuple):
        for key, item in zip(form.keys, items, strict=True):
            base.__setitem__(made, key, item)
    elif base is collections.deque:
        base.__init__(made, items, form.extra)
    elif base in (list, set):
        base.__init__(made, items)
    return made


def _build(form: _Form, values: list[Any]) -> Any:
    count = len(form.keys) if isinstance(form.keys, tuple) else form.keys
    items, rest = values[:count], iter(values[count:])
    if hasattr(form.cls, "__del__"):
        raise _refusal(form.cls, "has a finalizer")
    try:
        made = _with_items(form, items)
    except TypeError:
        if form.base not in COLLECTIONS:
            raise _refusal(form.cls, "is partly native") from None
        return form.cls(
            dict(zip(form.keys, items, strict=True)) if isinstance(form.keys, tuple) else items
        )
    if form.extra is True:
        object.__setattr__(made, "__dict__", made)
    attributes_of(made).update(zip(form.names, rest, strict=False))
    for slot, value in zip(form.slots, rest, strict=True):
        slot.__set__(made, value)
    return made


def _refusal(cls: type, why: str) -> TypeError:
    return TypeError(
        f"cannot convert the arrays in a {cls.__name__}: it {why}, so another cannot be made. "
        "Pass them in a dict, or register the class as a pytree"
    )


def opened(value: Any) -> Opened:
    cls, own = type(value), attributes_of(value)
    bases = (*COLLECTIONS, types.SimpleNamespace, object)
    base: Any = next(each for each in bases if issubclass(cls, each))
    keys: Any = []
    if issubclass(base, dict):
        keys = list(base.keys(value))
        values = [base.__getitem__(value, key) for key in keys]
    else:
        values = list(base.__iter__(value)) if base in COLLECTIONS else []
    extra = value.maxlen if base is collections.deque else own is value
    names, slots = {} if own is value else own, _slots_of(value)
    items = tuple(keys) if issubclass(base, dict) else len(values)
    form = _Form(cls, base, items, tuple(names), tuple(slots), extra)
    if base is tuple and len(getattr(cls, "_fields", ())) == len(values):
        keys = [*map(Attribute, getattr(cls, "_fields", ()))]
    keys = keys or [*range(len(values))]
    keys += map(Attribute, [*names, *(slot.__name__ for slot in slots)])
    return keys, [*values, *names.values(), *slots.values()], _build, form


def holds(value: Any, is_wanted: Callable[[Any], bool]) -> bool:
    """Whether it has such a part, at any depth, in what Python can see of it."""
    seen, waiting = {id(value): value}, [value]
    while waiting:
        if isinstance(each := waiting.pop(), _NOT_DATA):
            continue
        for part in opened(each)[1]:
            if type(part) not in ATOMS and id(part) not in seen:
                if is_wanted(part):
                    return True
                seen[id(part)] = part
                waiting.append(part)
    return False
