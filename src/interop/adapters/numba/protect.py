"""What protect() needs of Numba, as a producer and as a consumer."""

import functools
from operator import attrgetter
from typing import Any

from interop import _native
from interop._intercept.hooks import Export
from interop._protect import guards, kept
from interop._protect.hooks import ProtectHooks
from interop._util.imports import insisting, when_imported
from interop.adapters.numba import flavours, memory, private


def _protect_flavour(flavour: str, _module: object) -> None:
    with insisting(f"protect the hand-overs of {flavour}"):
        names = private.of(flavour)
        for need in filter(attrgetter("applies"), (names.array_base, names.argument_view)):
            need.require()
        home, original = names.importer.get()

    @functools.wraps(original)
    def from_interface(desc: Any, owner: Any = None, *args: Any, **kwargs: Any) -> Any:
        if held := guards.memory_of(owner):
            owner = guards.Holder(owner, held)
        return original(desc, owner, *args, **kwargs)

    setattr(home, original.__name__, from_interface)


def _protect() -> None:
    for flavour, entrance in flavours.ENTRANCES.items():
        when_imported(entrance, functools.partial(_protect_flavour, flavour))


def _guard_interface(export: Export) -> Any:
    """Guards a CUDA Array Interface that Numba reads.

    Of one of its own arrays, it makes no more than a view.
    """
    return export.result if export.producer == "numba" else guards.guard_interface(export)


def _guard_capsule(export: Export, stream: int) -> Any:
    """Guards a capsule for Numba.

    It asks once to learn the type, and drops the second capsule before it launches.
    """
    if stream != -1:
        with guards.kept_with_array(export) as buffer:
            _native.lend(guards.with_writer(export, buffer), stream)
    return export.result


HOOKS = ProtectHooks(
    keep=lambda export, span: kept.until_its_end(export.array, span, memory.keep),
    guard_interface=_guard_interface,
    guard_capsule=_guard_capsule,
    patch=_protect,
)
