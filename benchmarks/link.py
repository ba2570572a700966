"""NumPy arrays to the GPU, and back into new ones, by size and beside the quickest peer."""

import os

import cupy
import jax
import numpy as np
import torch
from timing import interleave, row
from transfers import timed

import interop

SIZES = [1 << power for power in range(12, 29, 2)]
# How many times as fast as the quickest peer, with all cores. Elsewhere 5% slower is the limit.
GAINS = {("up", 16 << 20): 1.5, ("down", 16 << 20): 1.5, ("up", 256 << 20): 4}
GAINS["down", 256 << 20] = 5


def uploads(array):
    return {
        "interop": lambda: interop.convert(array, "interop", device="cuda"),
        "torch": lambda: torch.from_numpy(array).cuda(),
        "CuPy": lambda: cupy.asarray(array),
        "JAX": lambda: jax.device_put(array).block_until_ready(),
    }


def downloads(array):
    buffer, tensor, in_cupy, in_jax = (upload() for upload in uploads(array).values())
    return {
        "interop": lambda: np.array(buffer),
        "torch": lambda: tensor.cpu().numpy(),
        "CuPy": in_cupy.get,
        # A JAX array keeps its first download, so each needs a new one.
        "JAX": lambda: np.asarray(in_jax.copy()),
    }


def warmed(call, repeats):
    """Or it would pay for the pages that the contender before it gave back to the system."""
    sample = timed(call, repeats, 1e6)

    def second():
        call()
        return sample()

    return second


def by_size(rounds, cores, gains):
    for size in SIZES:
        array, repeats = np.ones(size // 4, "float32"), max(1, min(100, (64 << 20) // size))
        for way, contenders in (("up", uploads), ("down", downloads)):
            calls = contenders(array)
            times = interleave({k: warmed(call, repeats) for k, call in calls.items()}, rounds)
            peer = min(list(calls)[1:], key=lambda name, times=times: times[name]["median"])
            target = round(1 / gains[way, size], 3) if (way, size) in gains else 1.05
            work = f"Link: {size >> 10:,} KiB {way}, {cores} cores"
            place = {"way": way, "bytes": size, "cores": cores}
            yield row(work, "interop", peer, times, target, "µs") | place


def run_on(cores):
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), cores)


def measure(rounds):
    cores = sorted(os.sched_getaffinity(0))
    yield from by_size(rounds, len(cores), GAINS)
    run_on(cores[:2])
    try:
        yield from by_size(rounds, 2, {})
    finally:
        run_on(cores)
