"""Calls as a real program makes them: one at a time, on new arrays, and from cold caches."""

import time

import cupy
import numpy as np
from busy import DIRECTIONS
from timing import alone, interleave, row, work_on

import interop

SCRATCH = np.zeros(64 << 20, "u1")


def sleep():
    time.sleep(0.001)


def evict():
    SCRATCH.__iadd__(1)


def from_an_empty_pool(allocate, empty):
    sizes = [int(2**power) for power in np.random.default_rng(0).uniform(6, 20, 2000)]

    def sample():
        empty()
        start = time.perf_counter_ns()
        [allocate(size) for size in sizes]
        return (time.perf_counter_ns() - start) / len(sizes)

    return sample


def measure(rounds):
    for work, (make, calls) in DIRECTIONS.items():
        for manner, before in (("alone", work_on), ("after a sleep", sleep), ("cold cache", evict)):
            contenders = {
                name: alone(call, make, before, fresh=True, samples=5)
                for name, call in list(calls.items())[:2]
            }
            # Short turns, since how deeply the CPU sleeps changes within a fraction of a second.
            times = interleave(contenders, 3 * rounds)
            yield row(f"{work}, a new array, {manner}", *contenders, times)
    ours, theirs = interop.DeviceMemoryResource(), cupy.cuda.MemoryPool()
    contenders = {
        "interop": from_an_empty_pool(ours.allocate, ours.trim),
        "CuPy's pool": from_an_empty_pool(theirs.malloc, theirs.free_all_blocks),
    }
    yield row("`allocate` and free, cold pool", *contenders, interleave(contenders, rounds))
