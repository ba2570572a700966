"""Has torch.compile call a function with fake tensors, and not read its code."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from interop._util.imports import Waiting, when_imported
from interop.adapters.torch import private
from interop.adapters.torch.ops import exported


def _allow(function: Callable[..., Any]) -> None:
    if allow := private.allow_in_graph.get():
        allow(function)


_waiting = Waiting(private.COMPILER, _allow)


@functools.cache
def _await_loader() -> None:
    when_imported(private.LOADER, exported.intercept_loads)


def keep_whole(function: Callable[..., Any]) -> None:
    """Has the compiler call a function, and not read its code.

    torch's compiler takes a second to import, so this waits until the program does.
    """
    _await_loader()
    _waiting.add(function)


def as_one_step(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a function one step of a compiled graph.

    Its results may be nested. Where the compiler cannot take a call, it runs as it is.
    """
    unread = torch.compiler.disable(function)

    def step(*args: Any, **keywords: Any) -> Any:
        return unread(*args, **keywords)

    mark = private.nonstrict_trace.get()
    return mark(step) if mark else unread
