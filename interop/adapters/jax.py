"""JAX."""

from typing import Any

import jax
import jax.dlpack

from interop import _native
from interop._arrays import importers
from interop._native import Buffer
from interop.adapters import Route


def _import(array: Any, stream: Any) -> Buffer:
    buffer = importers.from_dlpack(array, stream, readonly=True)  # JAX arrays are immutable
    _native.set_witness(buffer, array)
    return buffer


def route_for(cls: type) -> Route | None:
    return Route(_import) if hasattr(cls, "__dlpack__") else None


class _Producer:
    """Offers any memory as the plain host or CUDA memory that JAX takes, in a legacy capsule."""

    def __init__(self, buffer: Buffer) -> None:
        self._buffer = buffer

    def __dlpack_device__(self) -> tuple[int, int]:
        device = self._buffer.device_id
        return (1, 0) if device is None else (2, device)

    def __dlpack__(self, stream: int | None = None) -> object:
        if not self._buffer.is_device_accessible:
            return _native.legacy_capsule(self._buffer, True)
        # JAX computes on a stream that it does not show us.
        share = _native.lend(self._buffer, stream, roaming=True, reads_there=True)
        return _native.legacy_capsule(share, False)


def has_started_on_gpu() -> bool:
    try:
        return any(name != "cpu" for name in list(jax._src.xla_bridge._backends))
    except AttributeError:  # there is no public way to ask without starting it
        return True


def own_pools() -> list[tuple[str, int, int]]:
    if not jax._src.xla_bridge.backends_are_initialized():
        return []
    pools = []
    for device in jax.local_devices():
        if stats := device.memory_stats():
            live = stats["bytes_in_use"]
            cached = stats.get("pool_bytes", live) - live
            pools.append((f"JAX's pool, GPU {device.local_hardware_id}", live, cached))
    return pools


def _is_compact(buffer: Buffer) -> bool:
    step = buffer.dtype.itemsize
    for stride, length in sorted(zip(buffer.strides, buffer.shape, strict=True)):
        if length > 1 and stride != step:
            return not buffer.size
        step *= length
    return True


def export(buffer: Buffer, stream: Any) -> Any:
    dtype, on_gpu = buffer.dtype, buffer.is_device_accessible
    narrowed = jax.dtypes.canonicalize_dtype(dtype) if dtype.kind in "iufc" else dtype
    if narrowed != dtype:
        raise BufferError(
            f"JAX would copy {dtype} down to {narrowed}. "
            "Call jax.config.update('jax_enable_x64', True) first"
        )
    if not _is_compact(buffer):
        raise BufferError(
            f"JAX takes only compact layouts, not shape {buffer.shape} with strides "
            f"{buffer.strides}. Copy the array first"
        )
    alignment = 16 if on_gpu else 64
    if buffer.size and buffer.handle % alignment:
        raise BufferError(
            f"JAX shares only memory aligned to {alignment} bytes, and {buffer.handle:#x} is not. "
            "Copy it into interop.empty(...)"
        )
    if stream is not None:
        buffer.record_stream(stream)
    reader = buffer.view(readonly=True) if buffer.size else buffer.view(shape=buffer.shape)
    try:
        return jax.dlpack.from_dlpack(_Producer(reader), copy=False)
    except jax.errors.JaxRuntimeError as error:
        raise BufferError(f"JAX cannot take {buffer!r}: {error}") from None
