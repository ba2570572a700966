"""Tells the engine of a hand-over, and of the streams that protecting it would order."""

import functools
import linecache
import sys
import weakref
from types import FrameType
from typing import Any

from interop._check import _engine
from interop._check.hooks import CHECK
from interop._check.notes import or_note
from interop._intercept import exports
from interop._intercept.hooks import Export
from interop._registry import lookup

_INTERFACE = "__cuda_array_interface__"
_leases: dict[int, tuple[object, _engine.Lease]] = {}


def _handle(stream: Any) -> int:
    return stream if isinstance(stream, int) else int(stream.__cuda_stream__()[1])


def _writer(export: Export, device: int) -> int | None:
    rules = exports.intercepted[export.producer]
    if rules.writer:
        stream = rules.writer(export.plain, device)
        return None if stream is None else _handle(stream)
    if export.protocol == exports.CAI and not rules.hides_stream:
        return export.result.get("stream") or 1
    return None


def _readers(export: Export, device: int) -> list[int]:
    """Gives the streams that may read an export: none for a consumer that has no current stream,
    and so is told of one with each call.
    """
    has_no_current = export.consumer and not lookup.record(export.consumer).current_stream
    if has_no_current or export.protocol == exports.ARGUMENT:
        return []
    if export.protocol == exports.DLPACK and export.options["stream"] != -1:
        return [export.options["stream"] or 1]
    others = [each for each in lookup.in_use() if each.name != export.producer]
    streams = [each.current_stream(device) for each in others if each.current_stream]
    return [_handle(stream) for stream in streams if stream is not None]


def _is_a_look(export: Export) -> bool:
    """Whether the line that asked only names the attribute, as hasattr() does."""
    if export.protocol != exports.CAI or export.consumer:
        return False
    frame: FrameType | None = sys._getframe()
    while frame and (
        str(frame.f_globals.get("__name__")).startswith("interop.")
        or frame.f_code.co_name == _INTERFACE
    ):
        frame = frame.f_back
    return bool(frame and _INTERFACE in linecache.getline(frame.f_code.co_filename, frame.f_lineno))


def _note(export: Export) -> None:
    rules = exports.intercepted[export.producer]
    if not rules.is_on_gpu(export):
        return
    start, size = rules.span(export)
    hooks = CHECK.of(export.producer)
    if hooks.leases_blocks and (lease := _engine.lease(start, size, export.producer)):
        lease.attach(export.result)
        key = id(export.array)
        _leases[key] = weakref.ref(export.array, functools.partial(_leases.pop, key)), lease
    reader = export.options["stream"] if export.protocol == exports.DLPACK else -1
    if reader != -1 and hooks.is_being_written and hooks.is_being_written(export.array):
        _engine.note_writer(start, size, reader or 1)
    device = _engine.current_device()
    route = export.producer, export.protocol, export.consumer
    streams = _writer(export, device), _readers(export, device)
    _engine.handed_over(start, size, *route, _is_a_look(export), *streams)


def hear(export: Export) -> Any:
    with or_note(f"a hand-over from {export.producer}"):
        _note(export)
    return export.result
