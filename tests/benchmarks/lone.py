"""Calls as a real program makes them: one at a time, on new arrays, and from cold caches."""

import time

import cupy
import numpy as np
import torch
from calls import COUNT
from timing import alone, interleave, row, work_on

import interop

# The floors are the libraries' own parts of our route, as in calls.py.
DIRECTIONS = {
    "`wrap(cupy).to_torch()`": (
        lambda: cupy.ones(COUNT, "float32"),
        {
            "interop": lambda x: interop.wrap(x).to_torch(),
            "torch.from_dlpack": lambda x: torch.from_dlpack(x),
            "floor": lambda x: (read_array(x), torch._C._from_dlpack(PLAIN.__dlpack__(stream=-1))),
        },
    ),
    "`wrap(torch).to_cupy()`": (
        lambda: torch.ones(COUNT, device="cuda"),
        {
            "interop": lambda x: interop.wrap(x).to_cupy(),
            "cupy.asarray": lambda x: cupy.asarray(x),
            "floor": lambda x: (read_tensor(x), make_array(x)),
        },
    ),
}
PLAIN, FLOAT32 = interop.empty(COUNT, "float32"), np.dtype("float32")
SCRATCH = np.zeros(64 << 20, "u1")


def read_array(x):
    return x.dtype, x.shape, x.data.ptr, cupy.cuda.get_current_stream(0).ptr


def read_tensor(x):
    return x.requires_grad, x.is_neg(), x.untyped_storage(), cupy.cuda.get_current_stream(0).ptr


def make_array(x):
    memory = cupy.cuda.UnownedMemory(x.data_ptr(), 4 * COUNT, x, 0)
    return cupy.ndarray((COUNT,), FLOAT32, cupy.cuda.MemoryPointer(memory, 0))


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
        for manner, target, options in (
            ("alone", 0.4, {"before": work_on}),
            ("alone, after a sleep", 0.4, {"before": sleep}),
            ("alone, a new array", None, {"before": work_on, "fresh": True}),
            ("cold CPU cache", None, {"before": evict}),
        ):
            contenders = {
                name: alone(call, make, samples=5, **options) for name, call in calls.items()
            }
            # Short turns, since how deeply the CPU sleeps changes within a fraction of a second.
            times = interleave(contenders, 6 * rounds)
            yield row(f"{work}, {manner}", *list(calls)[:2], times, target)
    ours, theirs = interop.DeviceMemoryResource(), cupy.cuda.MemoryPool()
    contenders = {
        "interop": from_an_empty_pool(ours.allocate, ours.trim),
        "CuPy's pool": from_an_empty_pool(theirs.malloc, theirs.free_all_blocks),
    }
    yield row("`allocate` and free, cold pool", *contenders, interleave(contenders, rounds))
