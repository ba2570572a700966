"""Calls as a real program makes them: one at a time, on new arrays, and from cold caches."""

import statistics
import time

import cupy
import numpy as np
import torch
from calls import COUNT
from timing import interleave, row

import interop

DIRECTIONS = {
    "`wrap(cupy).to_torch()`": (
        lambda: cupy.ones(COUNT, "float32"),
        {
            "interop": lambda x: interop.wrap(x).to_torch(),
            "torch.from_dlpack": lambda x: torch.from_dlpack(x),
        },
    ),
    "`wrap(torch).to_cupy()`": (
        lambda: torch.ones(COUNT, device="cuda"),
        {"interop": lambda x: interop.wrap(x).to_cupy(), "cupy.asarray": lambda x: cupy.asarray(x)},
    ),
}
SCRATCH = np.zeros(64 << 20, "u1")


def pause():
    time.sleep(0.001)


def evict():
    SCRATCH.__iadd__(1)


def alone(call, make, before, fresh=False, samples=30):
    """The median of calls that each follow `before`. A `fresh` array's end is timed too."""
    kept = make()

    def sample():
        times = []
        for _ in range(samples):
            arrays = [make() if fresh else kept]
            before()
            start = time.perf_counter_ns()
            call(arrays.pop())
            times.append(time.perf_counter_ns() - start)
        return statistics.median(times)

    return sample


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
        for manner, target, options in (
            ("alone", 0.4, {"before": pause}),
            ("alone, a new array", None, {"before": pause, "fresh": True}),
            ("cold CPU cache", None, {"before": evict, "samples": 5}),
        ):
            contenders = {name: alone(call, make, **options) for name, call in calls.items()}
            yield row(f"{work}, {manner}", *calls, interleave(contenders, rounds), target)
    ours, theirs = interop.DeviceMemoryResource(), cupy.cuda.MemoryPool()
    contenders = {
        "interop": from_an_empty_pool(ours.allocate, ours.trim),
        "CuPy's pool": from_an_empty_pool(theirs.malloc, theirs.free_all_blocks),
    }
    yield row("`allocate` and free, cold pool", *contenders, interleave(contenders, rounds))
