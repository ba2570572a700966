"""What we replace in Numba to hear of its hand-overs, and how it is protected as a consumer."""

import functools
import sys
from contextlib import ExitStack
from operator import attrgetter
from typing import Any

from interop import _native
from interop._intercept import exports
from interop._protect import guards, kept
from interop._protect.spans import span_of
from interop._registry.record import Export, HandOvers, Span
from interop._util.imports import insisting, when_imported
from interop._util.patching import replace
from interop.adapters.numba import flavours, memory, private

# What a program imports to use each.
_ENTRANCES = {flavours.CLASSIC: "numba.cuda", flavours.MLIR: "numba_cuda_mlir.cuda"}


def _hear_arguments(undo: ExitStack, arrays: Any, original: Any) -> None:
    """A launch reads a tensor through torch's C interface, and never calls its __dlpack__."""

    @functools.wraps(original)
    def to_view(obj: Any, stream: Any = 0, *args: Any, **kwargs: Any) -> Any:
        make = functools.partial(original, obj, stream, *args, **kwargs)
        if "torch" in exports.rules and isinstance(obj, sys.modules["torch"].Tensor):
            return exports.heard("torch", obj, exports.ARGUMENT, {"stream": stream}, make)
        return make()

    replace(undo, arrays, original.__name__, to_view)


def _hear_flavour(undo: ExitStack, flavour: str, _module: object) -> None:
    names = private.of(flavour)
    if cls := names.array_base.get():
        exports.hear_interface(undo, "numba", cls)
    if names.argument_view.applies and (found := names.argument_view.get()):
        _hear_arguments(undo, *found)


def _hear(undo: ExitStack) -> None:
    for flavour, entrance in _ENTRANCES.items():
        when_imported(entrance, functools.partial(_hear_flavour, undo, flavour), undo)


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
    for flavour, entrance in _ENTRANCES.items():
        when_imported(entrance, functools.partial(_protect_flavour, flavour))


def _span(export: Export) -> Span:
    array = export.array
    return span_of(memory.address(array), array.shape, array.strides, array.dtype.itemsize)


def _guard_interface(export: Export) -> Any:
    """Of one of its own arrays, it makes no more than a view."""
    return export.result if export.producer == "numba" else guards.guard_interface(export)


def _guard_capsule(export: Export, stream: int) -> Any:
    """It asks once to learn the type, and drops the second capsule before it launches."""
    if stream != -1:
        with guards.kept_with_array(export) as buffer:
            _native.lend(guards.with_writer(export, buffer), stream)
    return export.result


HAND_OVERS = HandOvers(
    hear=_hear,
    is_on_gpu=lambda export: 0 not in export.array.shape,
    span=_span,
    keep=lambda export, span: kept.until_its_end(export.array, span, memory.keep),
    guard_interface=_guard_interface,
    guard_capsule=_guard_capsule,
    protect=_protect,
)
