"""The waits and the release that protect() adds to one hand-over."""

from collections.abc import Callable
from typing import Any

from interop import _native
from interop._arrays import dlpack
from interop._intercept import exports
from interop._intercept.hooks import Export
from interop._native import Buffer
from interop._protect.hooks import PROTECT
from interop._protect.kept import Kept
from interop._registry import lookup
from interop._registry.record import Adapter


def wrap(export: Export, stream: Any = None) -> Buffer:
    buffer = _native.wrap(export.plain, stream=stream)
    return buffer.view(readonly=True) if export.options.get("read_only") else buffer


def kept_with_array(export: Export) -> Kept:
    keep = PROTECT.of(export.producer).keep
    assert keep
    return keep(export, exports.intercepted[export.producer].span(export))


def _writer(export: Export, device: int) -> Any:
    ask = exports.intercepted[export.producer].writer
    return ask(export.plain, device) if ask else None


def with_writer(export: Export, buffer: Buffer) -> Buffer:
    """Orders a kept Buffer after the producer's stream.

    The array may have been written on another stream since it was first handed over.
    """
    assert buffer.device_id is not None
    if (writer := _writer(export, buffer.device_id)) is not None:
        buffer.record_stream(writer)
    return buffer


def _likely_readers(export: Export) -> list[Adapter]:
    asker = lookup.record(export.consumer) if export.consumer else None
    if asker and not asker.arrays:
        return [asker] if asker.name != export.producer else []
    others = [each for each in lookup.in_use() if each.name != export.producer]
    others = [each for each in others if each.current_stream]
    # A library that we do not know may be asking for another. And of several, the streams would
    # come to wait for each other.
    if asker or len(others) > 1:
        for each in others:
            if (path := PROTECT.of(each.name).native_path) and _native.native_caller_is(path):
                return [each]
    return [asker] if asker and asker.name != export.producer else others


def _is_in_capture(export: Export, buffer: Buffer, device: int) -> bool:
    """Whether the producer's stream is being captured.

    The producer's work is then a graph's, which the host cannot wait for.
    """
    streams = buffer.deallocation_stream, _writer(export, device)
    return any(each is not None and _native.is_capturing(each, device) for each in streams)


def _reader_streams(export: Export, buffer: Buffer, device: int) -> list[Any]:
    streams = []
    for reader in _likely_readers(export):
        if reader.current_stream and (stream := reader.current_stream(device)) is not None:
            streams.append(stream)
        elif export.consumer == reader.name and not _is_in_capture(export, buffer, device):
            _native.wait_for_users(buffer, False)  # it may launch on any stream
    return streams


def _lend_to_anyone(export: Export, buffer: Buffer) -> Buffer:
    """The consumer names no stream, so each one that it may be about to use is made to wait."""
    device, own = buffer.device_id, buffer.deallocation_stream
    assert device is not None
    streams = _reader_streams(export, buffer, device)
    capturing = [stream for stream in streams if _native.is_capturing(stream, device)]
    if not _native.is_capturing(own, device) or capturing:
        for stream in capturing or streams:
            _native.lend(buffer, stream)
    return _native.roam(buffer)


def guard_interface(export: Export) -> Any:
    with kept_with_array(export) as buffer:
        _lend_to_anyone(export, with_writer(export, buffer))
    return export.result


def guard_capsule(export: Export, stream: int) -> Any:
    if stream == -1:
        share = _lend_to_anyone(export, wrap(export))
    else:
        ready_on = stream if exports.intercepted[export.producer].hides_stream else None
        share = _native.lend(wrap(export, ready_on), stream)
    _native.attach_share(export.result, share)
    return export.result


def _guard_copy(export: Export, stream: int) -> Any:
    """Guards a capsule with a new array, which the producer has filled on its own stream."""
    writer = _writer(export, export.plain.__dlpack_device__()[1])
    buffer = _native.import_capsule(export.result, stream if writer is None else writer, None)
    return buffer.__dlpack__(stream=stream, max_version=export.options.get("max_version"))


def _guard(export: Export) -> Any:
    if not exports.intercepted[export.producer].is_on_gpu(export):
        return export.result
    if refusal := PROTECT.of(export.producer).refusal:
        raise ImportError(refusal)
    consumer = PROTECT.of(export.consumer) if export.consumer else None
    if export.protocol == exports.CAI:
        return ((consumer and consumer.guard_interface) or guard_interface)(export)
    stream, target = export.options["stream"] or 1, export.options.get("dl_device")
    if target is not None and target[0] == dlpack.HOST:
        return export.result
    if export.options.get("copy"):
        return _guard_copy(export, stream)
    return ((consumer and consumer.guard_capsule) or guard_capsule)(export, stream)


def or_refuse(guard: Callable[[], Any]) -> Any:
    """A consumer takes other errors to mean that it should try another keyword or protocol."""
    try:
        return guard()
    except (_native.CUDAError, Warning):
        raise
    except Exception as error:
        raise BufferError(f"interop could not protect this hand-over: {error}") from error


def guard(export: Export) -> Any:
    return or_refuse(lambda: _guard(export))


class Holder:
    """Stands in for an array as the owner of a consumer's view, and keeps the memory that was
    viewed even if the array is given other memory."""

    def __init__(self, owner: Any, memory: object) -> None:
        self._owner, self._memory = owner, memory

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_owner"), name)


def memory_of(array: Any) -> object:
    """Gives what a Holder must keep, or None if the array itself is enough.

    None if the array itself is enough.
    """
    library = lookup.library_of(type(array))
    hold = PROTECT.of(library).hold if library else None
    return hold(array) if hold else None
