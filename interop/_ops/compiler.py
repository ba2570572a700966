"""Has torch.compile call a function with fake tensors, and not read its code."""

import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from interop._runtime.imports import when_imported

_waiting: "weakref.WeakSet[Callable[..., Any]]" = weakref.WeakSet()
_dynamo: ModuleType | None = None


def _meet(dynamo: ModuleType) -> None:
    global _dynamo
    _dynamo = dynamo
    while _waiting:
        dynamo.allow_in_graph(_waiting.pop())


def keep_whole(function: Callable[..., Any]) -> None:
    """torch's compiler takes a second to import, so this waits until the program does."""
    _dynamo.allow_in_graph(function) if _dynamo else _waiting.add(function)


when_imported("torch._dynamo", _meet)
