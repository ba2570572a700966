"""Listens in on the hand-overs that the libraries make among themselves.

Nearly every one starts with the producer's `__dlpack__` or `__cuda_array_interface__`, so those are
what is replaced. The consumers stay as they are, with their own keywords, copies and errors.
"""

import functools
import sys
import threading
import types
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from types import FrameType
from typing import Any

from interop._intercept.hooks import Export, InterceptHooks
from interop._registry import lookup
from interop._util.patching import replace

DLPACK, CAI, ARGUMENT = "DLPack", "the CUDA Array Interface", "a kernel's argument"
_PROTOCOLS = ("__dlpack__", "__cuda_array_interface__")
_OURS = "interop"

Listener = Callable[[Export], Any]
listeners: list[Listener] = []
intercepted: dict[str, InterceptHooks] = {}
"""Of the libraries that are being listened to."""
forwarders: set[types.CodeType] = set()
"""Our replacements of a consumer's functions, which ask on that consumer's behalf."""


class _Request(threading.local):
    """A consumer's request for an export.

    An export may pass it on to another, as a subclass's does. The first knows who is asking, and a
    result is told only once.
    """

    depth = 0
    consumer: str | None = None
    told: Any = None
    is_telling = False  # a listener's wrap() may come back through an adapter's own code


_request = _Request()


def _consumer(frame: FrameType | None) -> str | None:
    while frame and (
        frame.f_code.co_name in _PROTOCOLS
        or frame.f_globals is globals()
        or frame.f_code in forwarders
    ):
        frame = frame.f_back
    name = lookup.name_for_package(str(frame and frame.f_globals.get("__name__")).partition(".")[0])
    return name if name in intercepted or name == _OURS else None


def _tell(export: Export) -> Any:
    _request.is_telling = True
    try:
        for listener in listeners:
            if (result := listener(export)) is not export.result:
                export = export._replace(result=result)
        return export.result
    finally:
        _request.is_telling = False


def report(
    producer: str, array: Any, protocol: str, options: Mapping[str, Any], make: Callable[[], Any]
) -> Any:
    """Tells the listeners of an export. A patch calls this, with `make` for what it replaced."""
    asker = _consumer(sys._getframe(1).f_back)
    consumer = _request.consumer if _request.depth and asker != _OURS else asker
    outer, _request.consumer = _request.consumer, consumer
    _request.depth += 1
    try:
        result = make()
        if consumer != _OURS and result is not _request.told and not _request.is_telling:
            to_plain = intercepted[producer].plain
            plain = to_plain(array) if to_plain else array
            result = _tell(Export(producer, array, plain, protocol, options, result, consumer))
            _request.told = result
        return result
    finally:
        _request.depth -= 1
        _request.consumer = outer
        if not _request.depth:
            _request.told = None


class Replacement:
    """A method that is equal to the one that it replaces. A `__torch_function__` is given the
    class's method, and may look it up among those that it saw before."""

    def __init__(self, original: Any, function: Callable[..., Any]) -> None:
        self._original, self._function = original, function
        functools.update_wrapper(self, original)

    def __get__(self, instance: Any, _owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self._function, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)

    def __reduce__(self) -> str:
        return self._original.__qualname__


def reporting_capsules(producer: str, original: Any, default_stream: int | None) -> Any:
    @functools.wraps(original)
    def export(*args: Any, **options: Any) -> Any:
        array = args[0] if args else options.get("data", options.get("self"))
        make = functools.partial(original, *args, **options)
        return report(producer, array, DLPACK, {"stream": default_stream} | options, make)

    return export


def intercept_capsules(
    undo: ExitStack, producer: str, owner: Any, name: str, default_stream: int | None
) -> None:
    """Patches `owner`'s function of that name, if it has one."""
    if original := getattr(owner, name, None):
        replace(undo, owner, name, reporting_capsules(producer, original, default_stream))


def intercept_interface(undo: ExitStack, producer: str, cls: Any) -> None:
    original = cls.__cuda_array_interface__
    read: Any = original.fget if type(original) is property else original.__get__

    def interface(array: Any) -> Any:
        return report(producer, array, CAI, {}, functools.partial(read, array))

    setter, deleter = (getattr(original, name, None) for name in ("__set__", "__delete__"))
    if type(original) is property:
        setter, deleter = original.fset, original.fdel
    rest = setter, deleter, original.__doc__
    if type(original) is not property or "__cuda_array_interface__" not in vars(cls):
        return replace(undo, cls, "__cuda_array_interface__", property(interface, *rest))
    # A property stays the object that it was, for the reason that Replacement gives.
    property.__init__(original, interface, *rest)
    undo.callback(property.__init__, original, read, *rest)
