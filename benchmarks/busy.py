"""A hand-over and its release while the GPU is busy, as it is in a program that runs ahead."""

import time

import cupy
import torch
from support import cuda
from timing import interleave, row

import interop

COUNT, CALLS = 1 << 16, 100
DIRECTIONS = {
    "CuPy to torch": (
        lambda: cupy.ones(COUNT, "float32"),
        {
            "interop": lambda x: interop.wrap(x).to_torch(),
            "torch.from_dlpack": lambda x: torch.from_dlpack(x),
        },
    ),
    "torch to CuPy": (
        lambda: torch.ones(COUNT, device="cuda"),
        {
            "interop": lambda x: interop.wrap(x).to_cupy(),
            "cupy.asarray": lambda x: cupy.asarray(x),
            "cupy.from_dlpack": lambda x: cupy.from_dlpack(x),
        },
    ),
}


def contender(call, make, is_new, streams):
    """A new array's end is timed too, and so is what interop does once the GPU has caught up."""

    def sample():
        arrays = [make() for _ in range(CALLS)] if is_new else [make()] * CALLS
        latches = [cuda.Latch(stream) for stream in streams]
        start = time.perf_counter_ns()
        while arrays:
            call(arrays.pop())
        taken = time.perf_counter_ns() - start
        [latch.open() for latch in latches], cuda.sync()
        start = time.perf_counter_ns()
        interop.drain()
        return (taken + time.perf_counter_ns() - start) / CALLS

    return sample


def rows(streams, rounds):
    for direction, (make, calls) in DIRECTIONS.items():
        for manner, is_new, target in (("a new array", True, 0.85), ("the same array", False, 0.9)):
            contenders = {
                name: contender(call, make, is_new, streams) for name, call in calls.items()
            }
            # cupy.asarray makes no wait, so between two streams it is no way to hand over.
            peer = list(calls)[1 if len(streams) == 1 else -1]
            work = f"{direction}, {manner}" + ", two streams" * (len(streams) > 1)
            yield row(work, "interop", peer, interleave(contenders, 4 * rounds), target)


def measure(rounds):
    yield from rows([1], rounds)
    with cupy.cuda.Stream(non_blocking=True) as own, torch.cuda.stream(torch.cuda.Stream()):
        yield from rows([own, torch.cuda.current_stream()], rounds)
