"""Has torch.compile call a function with fake tensors, and not read its code."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from interop._runtime.imports import is_imported, when_imported
from interop.adapters.torch import exported, private

_waiting: "weakref.WeakSet[Callable[..., Any]]" = weakref.WeakSet()


def _allow_waiting(_compiler: object = None) -> None:
    allow = private.allow_in_graph.get()
    while allow and _waiting:
        allow(_waiting.pop())


@functools.cache
def _await_compiler() -> None:
    when_imported(private.COMPILER, _allow_waiting)


@functools.cache
def _await_loader() -> None:
    when_imported(private.LOADER, exported.hear_of_loads)


def keep_whole(function: Callable[..., Any]) -> None:
    """torch's compiler takes a second to import, so this waits until the program does."""
    _waiting.add(function)
    _await_loader()
    _allow_waiting() if is_imported(private.COMPILER) else _await_compiler()


def as_one_step(function: Callable[..., Any]) -> Callable[..., Any]:
    """Its results may be nested. Where the compiler cannot take a call, it runs as it is."""
    unread = torch.compiler.disable(function)

    def step(*args: Any, **keywords: Any) -> Any:
        return unread(*args, **keywords)

    mark = private.nonstrict_trace.get()
    return mark(step) if mark else unread
