"""Tells the checker what Numba's kernels do with their parameters."""

import functools
import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from interop._check import _engine, ptx
from interop._check.hooks import CheckHooks
from interop._check.notes import or_note, reading_kernel
from interop._check.roles import OTHER, Kind, Role
from interop._util.imports import when_imported
from interop._util.patching import replace
from interop.adapters.numba import flavours, private


def _flattened(type_: Any, types: Any) -> Iterator[Any]:
    """Gives for each of a value's parameters the array whose pointer it is, OTHER, or None."""
    if isinstance(type_, types.Array):
        # Two owners, the size and the itemsize; the pointer; the lengths and the strides.
        yield from [OTHER] * 4 + [type_] + [OTHER] * (2 * type_.ndim)
    elif isinstance(type_, types.BaseTuple):
        for each in type_:
            yield from _flattened(each, types)
    else:
        yield from [None] * (1 + isinstance(type_, types.Complex))


def roles_of(text: str, symbol: str, argument_types: Any) -> list[Role]:
    types, as_dtype = private.of(flavours.CLASSIC).kernel_types.get()
    roles = ptx.roles(text, symbol)
    parts = [part for each in argument_types for part in _flattened(each, types)]
    if len(parts) != len(roles):  # an extension has added a type
        return roles
    for index, part in enumerate(parts):
        if isinstance(part, types.Array) and roles[index].kind != Kind.NUMBER:
            itemsize = as_dtype(part.dtype).itemsize
            _, effect, is_indirect, *_ = roles[index]
            roles[index] = Role(Kind.POINTER, effect, is_indirect, part.ndim, 8, itemsize)
        elif part is not None:
            roles[index] = OTHER
    return roles


def _watch_launches(undo: ExitStack, _module: object) -> None:
    with or_note("what Numba's kernels read and write"):
        names = private.of(flavours.CLASSIC)
        kernel_class, launch = names.kernel_launch.get()
        names.kernel_types.get()
        described: weakref.WeakSet[Any] = weakref.WeakSet()

        @functools.wraps(launch)
        def describe_and_launch(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            if kernel not in described:
                with reading_kernel(kernel.entry_name):
                    text = kernel.inspect_asm(None)
                    roles = roles_of(text, kernel.entry_name, kernel.argument_types)
                    _engine.describe_kernel(0, kernel.entry_name, roles)
                described.add(kernel)
            return launch(kernel, *args, **kwargs)

        replace(undo, kernel_class, "launch", describe_and_launch)


def watch(undo: ExitStack) -> None:
    if flavours.CLASSIC in flavours.installed():
        when_imported("numba.cuda", functools.partial(_watch_launches, undo), undo)


HOOKS = CheckHooks(watch)
