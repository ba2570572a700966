"""JAX's arrays."""

import functools
from typing import Any

import jax
import jax.dlpack

from interop import _native
from interop._arrays import dlpack, geometry, importers
from interop._arrays.host_arrays import NoMemoryError
from interop._native import Buffer
from interop._registry import exporting, lookup
from interop._registry.record import Adapter, Route
from interop.adapters.jax import dtypes, private


def _import(array: Any, stream: Any) -> Buffer:
    device, *others = (sharding := array.sharding).device_set
    if device.platform == "gpu" and not others and sharding.memory_kind == "device":
        return _native.import_in_turn(array, device.local_hardware_id, stream)
    buffer = importers.from_dlpack(array, stream, readonly=True)  # JAX arrays are immutable
    _native.set_witness(buffer, array)
    return buffer


def _refuse_tracer(*_: Any) -> Buffer:
    raise NoMemoryError("cannot wrap an array inside jax.jit, vmap or grad: it has no memory yet")


def _import_callback_argument(argument: Any, stream: Any) -> Buffer:
    buffer = importers.from_unordered_dlpack(argument, stream)
    return buffer if argument.writeable else buffer.view(readonly=True)


def is_traced(array: Any) -> bool:
    return isinstance(array, jax.core.Tracer)


def route_for(cls: type) -> Route | None:
    if issubclass(cls, jax.core.Tracer):
        return Route(_refuse_tracer)
    if hasattr(cls, "writeable"):  # only those of buffer_callback have it
        return Route(_import_callback_argument)
    return Route(_import) if hasattr(cls, "__dlpack__") else None


class _Producer:
    """Offers any memory as the plain host or CUDA memory that JAX takes, in a legacy capsule."""

    def __init__(self, buffer: Buffer) -> None:
        self._buffer = buffer

    def __dlpack_device__(self) -> tuple[int, int]:
        device = self._buffer.device_id
        return (dlpack.HOST, 0) if device is None else (dlpack.DEVICE, device)

    def __dlpack__(self, stream: int | None = None) -> object:
        if not self._buffer.is_device_accessible:
            return _native.legacy_capsule(self._buffer, True)
        # JAX computes on a stream that it does not show us.
        share = _native.lend(self._buffer, stream, roaming=True, reads_there=True)
        return _native.legacy_capsule(share, False)


def _has_started_on_gpu() -> bool:
    """Whether JAX has started on the GPU, where it captures graphs on streams that it hides."""
    if not private.backends:
        return True
    return any(name != "cpu" for name in list(getattr(private.bridge, private.backends)))


def _missed_alignment(buffer: Buffer) -> int:
    alignment = 16 if buffer.is_device_accessible else 64
    return alignment if buffer.size and _native.address_of(buffer) % alignment else 0


def can_share(buffer: Buffer) -> bool:
    return geometry.is_compact(buffer) and not _missed_alignment(buffer)


def copy_for(buffer: Buffer, stream: Any) -> tuple[Buffer, Any]:
    return exporting.plain_copy(buffer, stream), None


@functools.cache
def device_of(number: int | None) -> Any:
    if number is None:
        return jax.local_devices(backend="cpu")[0]
    for device in jax.local_devices(backend="gpu"):
        if device.local_hardware_id == number:
            return device
    raise BufferError(f"JAX was started without GPU {number}")


def export(buffer: Buffer, stream: Any) -> Any:
    dtypes.require_unnarrowed(buffer.dtype)
    if not geometry.is_compact(buffer):
        raise BufferError(
            f"JAX takes only compact layouts, not shape {buffer.shape} with strides "
            f"{buffer.strides}. Pass copy=None"
        )
    if alignment := _missed_alignment(buffer):
        raise BufferError(
            f"JAX shares only memory aligned to {alignment} bytes, and {buffer.handle:#x} is not. "
            "Pass copy=None"
        )
    if stream is not None:
        buffer.record_stream(stream)
    reader = buffer.view(readonly=True) if buffer.size else buffer.view(shape=buffer.shape)
    try:
        if not private.from_capsule:  # which takes a third of the time
            return jax.dlpack.from_dlpack(_Producer(reader), copy=False)
        device, handle = device_of(gpu := reader.device_id), None
        if gpu is not None:
            handle = device.get_stream_for_external_ready_events()
        return private.from_capsule(_Producer(reader).__dlpack__(handle), device, handle)
    except jax.errors.JaxRuntimeError as error:
        raise BufferError(f"JAX cannot take {buffer!r}: {error}") from None


def as_array(buffer: Buffer) -> Any:
    """Exports for jnp.array() and its like, which treat a Buffer as they do a NumPy array."""
    if not can_share(buffer):
        buffer = exporting.plain_copy(buffer, None)
    narrowed = dtypes.narrowed(buffer.dtype)
    if narrowed == buffer.dtype:
        return export(buffer, None)
    with dtypes.enable_x64():
        return export(buffer, None).astype(narrowed)


ADAPTER = Adapter(
    "jax",
    route_for=route_for,
    export=export,
    can_share=can_share,
    copy_for=copy_for,
    hides_captures=_has_started_on_gpu,
)
lookup.add(ADAPTER)
