"""The demo's programs, written as a user would. Each yields claims, and whether they held."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import interop

Claims = Iterator[tuple[str, bool]]
COUNT = 1 << 20

# Holds its stream until the host sets the flag, or for some seconds at most.
_LATCH = r"""
extern "C" __global__ void latch(volatile int* flag) {
    long long start = clock64();
    while (!*flag && clock64() - start < 10000000000LL) {}
}
"""


def host_ownership() -> Claims:
    source = np.arange(COUNT, dtype=np.float32)
    yield (
        "wrap() sees a NumPy array at its address",
        interop.wrap(source).handle == source.ctypes.data,
    )

    mr = interop.TrackingResource(interop.HostMemoryResource())
    buffer = interop.empty(COUNT, "float32", mr=mr)
    buffer.copy_from(source)
    array = np.from_dlpack(buffer)
    yield "NumPy takes a Buffer through DLPack with no copy", array.ctypes.data == buffer.handle

    buffer.close()
    with interop.empty(COUNT, "float32", mr=mr) as other:
        other.fill(-1)
    yield "close() and a new allocation leave that array intact", np.array_equal(array, source)
    yield f"the array alone keeps {mr.live_bytes} bytes alive", mr.live_bytes == source.nbytes
    del array
    yield "they go back to the resource with the last array", mr.live_bytes == 0


def numba_manager() -> Claims:
    from numba import cuda

    mr = interop.TrackingResource(interop.DeviceMemoryResource())
    interop.install(mr, libraries=["numba"])

    def square(values: Any) -> None:
        index = cuda.grid(1)
        values[index] *= values[index]

    source = np.arange(COUNT, dtype=np.int64)
    array = cuda.to_device(source)
    yield f"Numba took {mr.live_bytes} bytes from our resource", mr.live_bytes == source.nbytes
    cuda.jit(square)[COUNT // 256, 256](array)
    yield "a kernel squared them", np.array_equal(array.copy_to_host(), source**2)
    del array
    interop.drain()
    yield "they went back with the array", mr.live_bytes == 0


def wrap_cupy() -> Claims:
    import cupy

    array = cupy.arange(COUNT, dtype=cupy.float32)
    buffer = interop.wrap(array)
    yield f"no copy: {buffer}", buffer.handle == array.data.ptr
    del array
    yield "the Buffer keeps the data alive", np.array_equal(np.array(buffer), np.arange(COUNT))


def feed_torch() -> Claims:
    import torch

    mr = interop.TrackingResource(interop.DeviceMemoryResource())
    buffer = interop.empty(COUNT, "float32", stream=interop.Stream(), mr=mr)
    buffer.fill(2)
    tensor = torch.from_dlpack(buffer)
    yield "the tensor has the Buffer's address", tensor.data_ptr() == buffer.handle
    buffer.close()
    yield "it saw the fill from another stream, and outlives close()", bool((tensor == 2).all())
    del tensor
    interop.drain()
    yield "the memory went back with the tensor", mr.live_bytes == 0


def _wrong_values(share: Callable[[Any], Any]) -> int:
    """Has torch read an array late, after it was dropped and CuPy has allocated again."""
    import cupy
    import torch

    flag = torch.ones(1, dtype=torch.int32).pin_memory()
    latch = cupy.RawKernel(_LATCH, "latch")
    producer, consumer = cupy.cuda.Stream(non_blocking=True), torch.cuda.Stream()
    seen = torch.empty(COUNT, device="cuda")
    # The first round has the latch open: loading a kernel would wait for a closed one.
    for latch_open in (1, 0):
        flag[0] = latch_open
        with producer, torch.cuda.stream(consumer):
            tensor = share(cupy.full(COUNT, 1, cupy.float32))
            with cupy.cuda.Stream.from_external(consumer):
                latch((1,), (1,), (np.uintp(flag.data_ptr()),))
            seen.copy_(tensor)
            del tensor
            cupy.full(COUNT, 2, cupy.float32)
        producer.synchronize()
        flag[0] = 1
        consumer.synchronize()
        interop.drain()
    return int((seen != 1).sum())


def reuse_race() -> Claims:
    import torch

    wrong = _wrong_values(torch.from_dlpack)
    yield f"torch.from_dlpack(array):       {wrong} of {COUNT} values wrong", wrong > 0
    wrong = _wrong_values(lambda array: interop.wrap(array).to_torch())
    yield f"interop.wrap(array).to_torch(): {wrong} of {COUNT} values wrong", wrong == 0
