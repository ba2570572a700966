"""Driver calls through cuda-bindings, for set-up that is too rare to need the core."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any

from cuda.bindings import driver

from interop._native import CUDAError

__all__ = ["call", "driver", "export_data", "relaxed_capture", "uuid_of"]


def call(name: str, *arguments: Any) -> Any:
    """What the driver's function gives: nothing, a value, or a list of them."""
    status, *values = getattr(driver, name)(*arguments)
    if status:
        error = CUDAError(f"{name} failed with {status.name}")
        error.code = int(status)
        raise error
    return values[0] if len(values) == 1 else values or None


@contextlib.contextmanager
def relaxed_capture() -> Iterator[None]:
    """Keeps this thread's calls in a with-block from harming a capture on an unrelated stream."""
    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    mode = call("cuThreadExchangeStreamCaptureMode", relaxed)
    try:
        yield
    finally:
        driver.cuThreadExchangeStreamCaptureMode(mode)


@functools.cache
def uuid_of(gpu: int) -> bytes:
    """Names a GPU for other processes, which may number it otherwise."""
    return bytes(call("cuDeviceGetUuid", gpu).bytes)


def export_data(data: Any) -> memoryview:
    """The bytes in a CUmemPoolPtrExportData, which cuda-bindings 13.5 no longer shows."""
    return memoryview((ctypes.c_ubyte * 64).from_address(data.getPtr())).cast("B")
