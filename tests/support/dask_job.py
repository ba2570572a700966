"""Passes Buffers through three steps on two Dask workers, and restarts one of them midway.

argv[1] is "host" (NumPy), "device" (no array library) or "libraries" (CuPy, torch, Numba).
argv[2] is "plugin", or "bare" for workers that first hear of interop in a message.
"""

import functools
import gc
import logging
import sys
import time

import numpy as np


def start(mode, chunk):
    import interop

    if mode == "libraries":
        import cupy

        with cupy.cuda.Stream(non_blocking=True):
            return interop.wrap((cupy.asarray(chunk.to_cupy()) * 2).T)
    return in_memory_of(mode, np.array(chunk).T * 2)


def middle(mode, buffer):
    import interop

    if mode == "libraries":
        import torch

        with torch.cuda.stream(torch.cuda.Stream()):
            return interop.wrap((buffer.to_torch() + 1).contiguous())
    return in_memory_of(mode, np.array(buffer) + 1)


@functools.cache
def square_kernel():
    from numba import cuda

    @cuda.jit
    def square(out, source):
        row, column = cuda.blockIdx.x, cuda.threadIdx.x
        out[row, column] = source[row, column] * source[row, column]

    return square


def finish(mode, buffer):
    import interop

    if mode == "libraries":
        from numba import cuda

        out = cuda.device_array(buffer.shape, buffer.dtype)
        square_kernel()[buffer.shape](out, buffer.to_numba())
        assert "numba" in [block.library for block in interop.default_resource().live()]
        return interop.wrap(out)
    return in_memory_of(mode, np.array(buffer) ** 2)


def in_memory_of(mode, array):
    import interop

    buffer = interop.empty(array.shape, array.dtype)
    buffer.copy_from(np.ascontiguousarray(array))
    assert buffer.is_device_accessible == (mode != "host")
    return buffer


def on_gpu_if_wanted(mode, buffer):
    return buffer if mode == "host" else in_memory_of(mode, buffer.to_numpy())


def live_bytes(tracked):
    import interop

    gc.collect(), interop.drain()
    live = sum(share.live + share.held for share in interop.report().shares)
    if tracked:
        assert interop.default_resource().peak_bytes, "the plugin's pool was not used"
        live += interop.default_resource().live_bytes
    return live


def main(mode, plugin):
    from distributed import Client, LocalCluster, wait

    from interop import wrap
    from interop.adapters.dask import InteropPlugin
    from support import dask_job as job  # so that tasks name their functions, and do not hold them

    data = np.random.default_rng(0).integers(100, size=(6, 256, 128))
    options = {"n_workers": 2, "threads_per_worker": 2, "processes": True, "host": "127.0.0.1"}
    options |= {"dashboard_address": None, "silence_logs": logging.CRITICAL}
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        if plugin == "plugin":
            libraries = ["cupy", "numba"] if mode == "libraries" else []
            client.register_plugin(InteropPlugin(libraries=libraries, track=True, limit="1GiB"))

        def step(function, inputs, worker):
            return [client.submit(function, mode, one, workers=[worker]) for one in inputs]

        futures = client.scatter([wrap(chunk) for chunk in data], workers=[0], hash=False)
        futures = step(job.middle, step(job.start, step(job.on_gpu_if_wanted, futures, 0), 0), 1)
        wait(futures)
        client.restart_workers([0], timeout=120)
        results = client.gather(step(job.finish, futures, 0))
        assert all(result.is_device_accessible == (mode != "host") for result in results)
        equal = np.array_equal(
            [np.array(one) for one in results], (data.swapaxes(1, 2) * 2 + 1) ** 2
        )
        del futures, results
        tracked, deadline = plugin == "plugin" and mode != "host", time.monotonic() + 20
        while (
            live := sum(client.run(job.live_bytes, tracked).values())
        ) and time.monotonic() < deadline:
            time.sleep(0.1)
        print(f"{'equal' if equal else 'wrong'}, {live + live_bytes(False)} bytes live")


if __name__ == "__main__":
    main(*sys.argv[1:])
