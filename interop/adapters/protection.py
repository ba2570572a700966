"""interop.protect(): the libraries' own hand-overs, with our waits and our release."""

import copy
import functools
import warnings
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from interop import _native, adapters
from interop._native import Buffer
from interop._runtime.imports import when_imported
from interop.adapters import exports
from interop.adapters.exports import Export

_CPU = 1


class _Kept(NamedTuple):
    watch: "weakref.ref[Any]"
    span: tuple[int, int]
    buffer: Buffer


class _Interface(dict[str, Any]):
    """On its way to JAX, which drops the array that it came from."""

    export: Export


_kept: dict[int, _Kept] = {}
_jax_import_is_ours = False


def _plain_tensor(tensor: Any) -> Any:
    """On the same bytes, which is all that torch's exports show of a lazy conjugate or negation."""
    tensor = tensor.conj() if tensor.is_conj() else tensor
    return (tensor._neg_view() if tensor.is_neg() else tensor).detach()


def _wrap(export: Export, stream: Any = None) -> Buffer:
    array = export.array
    is_lazy = export.producer == "torch" and (array.is_conj() or array.is_neg())
    return _native.wrap(_plain_tensor(array) if is_lazy else array, stream=stream)


def _wrap_twin(export: Export) -> Buffer:
    """A Buffer that keeps the array's memory alive, and not the array."""
    array = export.array
    if export.producer == "torch":
        return _native.wrap(_plain_tensor(array))
    if export.producer == "cupy":
        ndarray = adapters.adapter("cupy").ARRAY
        return _native.wrap(ndarray(array.shape, array.dtype, array.data, array.strides))
    if export.producer == "numba":
        return _native.wrap(copy.copy(array))
    return adapters.adapter("jax").wrap_twin(array)


def _kept_with_array(export: Export) -> Buffer:
    """For a consumer that never says when it has finished: released when the array ends."""
    key, span = id(export.array), exports.span(export)
    if (kept := _kept.get(key)) and kept.span == span:
        if export.producer in ("torch", "cupy"):
            writer = adapters.adapter(export.producer).current_stream(kept.buffer.device_id)
            kept.buffer.record_stream(writer)
        return kept.buffer
    forget = functools.partial(_kept.pop, key)  # the dead reference becomes the default
    _kept[key] = kept = _Kept(weakref.ref(export.array, forget), span, _wrap_twin(export))
    return kept.buffer


def _lend_to_anyone(export: Export, buffer: Buffer) -> Buffer:
    """The consumer names no stream, so each one that it may be about to use is made to wait."""
    device = buffer.device_id
    if export.consumer == "numba":
        buffer.sync()  # as Numba does for a producer that names its stream
        streams = []
    else:
        likely = [export.consumer] if export.consumer else ["torch", "cupy"]
        libraries = [adapters.in_use(name) for name in likely if name != export.producer]
        streams = [library.current_stream(device) for library in libraries if library]
    own = buffer.deallocation_stream
    capturing = [stream for stream in streams if _native.is_capturing(stream, device)]
    if not _native.is_capturing(own, device) or capturing:
        for stream in capturing or streams:
            _native.lend(buffer, stream)
    return _native.roam(buffer)


def _guard_interface(export: Export, interface: Any) -> Any:
    if export.consumer != "jax":
        _lend_to_anyone(export, _kept_with_array(export))
        return interface
    if not _jax_import_is_ours:
        raise BufferError("this JAX reads the CUDA Array Interface in a way that is new to interop")
    tagged = _Interface(interface)
    tagged.export = export
    return tagged


def _guard_copy(export: Export, capsule: Any, stream: int) -> Any:
    """The capsule has a new array, which the producer has filled on its current stream."""
    if export.producer == "jax":
        buffer = _native.import_capsule(capsule, stream, None)
    else:
        device = export.array.__dlpack_device__()[1]
        writer = adapters.adapter(export.producer).current_stream(device)
        buffer = _native.import_capsule(capsule, writer, None)
    return buffer.__dlpack__(stream=stream, max_version=export.options.get("max_version"))


def _guard_capsule(export: Export, capsule: Any) -> Any:
    stream, target = export.options["stream"] or 1, export.options.get("dl_device")
    if target is not None and target[0] == _CPU:
        return capsule
    if export.options.get("copy"):
        return _guard_copy(export, capsule, stream)
    if export.consumer == "numba":
        # It asks once to learn the type, and drops the second capsule before it launches.
        if stream != -1:
            _native.lend(_kept_with_array(export), stream)
        return capsule
    if stream == -1:
        share = _lend_to_anyone(export, _wrap(export))
    elif export.consumer == "jax":
        reader = _wrap(export).view(readonly=True)
        share = _native.lend(reader, stream, roaming=True, reads_there=True)
    else:
        ready_on = stream if export.producer == "jax" else None
        share = _native.lend(_wrap(export, ready_on), stream)
    _native.attach_share(capsule, share)
    return capsule


def _or_warn(guard: Callable[[], Any], unguarded: Any) -> Any:
    """What works without interop has to go on working."""
    try:
        return guard()
    except _native.CUDAError:
        raise
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        message = f"interop could not protect this hand-over: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return unguarded


def _guard(export: Export, result: Any) -> Any:
    if not exports.is_on_gpu(export) or 0 in export.array.shape:
        return result
    guard = _guard_interface if export.protocol == exports.CAI else _guard_capsule
    return _or_warn(lambda: guard(export, result), result)


def _meet_torch(torch: ModuleType) -> None:
    original = torch.Tensor.record_stream

    @functools.wraps(original)
    def record_stream(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        if type(self) in (torch.Tensor, torch.nn.Parameter) and self.layout == torch.strided:
            (stream,) = *args, *kwargs.values()
            if not (storage := self.untyped_storage()).resizable():  # so it was imported
                _native.record_stream_on_lent(storage.data_ptr(), _cuda_stream(torch, stream))
        return result

    torch.Tensor.record_stream = record_stream


def _cuda_stream(torch: ModuleType, stream: Any) -> Any:
    """A plain torch.Stream does not show its handle."""
    return torch.cuda.Stream(
        stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
    )


def _meet_jax(jax: ModuleType) -> None:
    global _jax_import_is_ours
    home = getattr(jax._src.lib, "_jax", None)
    if not (original := getattr(home, "cuda_array_interface_to_buffer", None)):
        return

    def from_interface(cai: Any, *args: Any, **kwargs: Any) -> Any:
        array = original(cai, *args, **kwargs)
        if not isinstance(cai, _Interface):
            return array
        return _or_warn(lambda: adapters.adapter("jax").view_of(_wrap(cai.export)), array)

    setattr(home, "cuda_array_interface_to_buffer", from_interface)  # noqa: B010
    _jax_import_is_ours = True


@functools.cache
def _protect() -> None:
    _native.keep_lent_table()
    exports.listen(_guard)
    when_imported("torch", _meet_torch)
    when_imported("jax", _meet_jax)


def protect() -> None:
    """Make hand-overs among CuPy, torch, Numba and JAX go through interop, for good.

    It covers `from_dlpack`, `torch.as_tensor`, `cupy.asarray`, `jnp.asarray`, `as_cuda_array`, and
    arrays passed straight to another library's kernel or function, whenever those libraries are
    imported. `Tensor.record_stream` then protects imported memory too. No allocator changes.
    """
    _protect()
