"""Remembers what was made for the latest kinds of call."""

import collections
from collections.abc import Callable, Hashable
from typing import Any

import jax

from interop.adapters.bridges import trees

_MOST = 64


class Plans:
    def __init__(self, name: str) -> None:
        self._name = name
        self._plans: collections.OrderedDict[Any, Any] = collections.OrderedDict()

    def _require_hashable(self, outline: trees.Outline) -> None:
        for each in trees.constants(outline):
            if not isinstance(each, Hashable):
                raise TypeError(
                    f"an argument of {self._name} has a {type(each).__name__}, which is no array, "
                    "and cannot be a constant since it has no hash. Close over it"
                ) from None

    def get(
        self,
        outline: trees.Outline,
        types: Any,
        make: Callable[[], Any],
        still_holds: Callable[[Any], bool] = bool,
    ) -> Any:
        key = outline, types, jax.config.jax_enable_x64
        try:
            plan = self._plans.pop(key, None)
        except TypeError:
            self._require_hashable(outline)
            raise
        self._plans[key] = plan = plan if plan and still_holds(plan) else make()
        if len(self._plans) > _MOST:
            self._plans.popitem(last=False)
        return plan
