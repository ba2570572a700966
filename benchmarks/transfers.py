"""Small copies, fills, downloads, pinned memory and uploads, as the host sees them."""

import itertools
import time

import cupy
import numpy as np
import torch
from support import cuda
from timing import alone, interleave, row, work_on

import interop


def timed(call, calls=1, unit=1e3, settled=True):
    def sample():
        cuda.sync()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        if settled:
            cuda.sync()
        return (time.perf_counter() - start) * unit / calls

    return sample


def small_copies(rounds):
    source, target = torch.ones(32, 32, device="cuda"), torch.empty(32, 32, device="cuda")
    for layout, view in (("", source), (", transposed", source.T)):
        ours, theirs = interop.wrap(target), interop.wrap(view)
        calls = {
            "interop": lambda _=None, a=ours, b=theirs: a.copy_from(b),
            "torch's copy_": lambda _=None, b=view: target.copy_(b),
            "interop, from a tensor": lambda _=None, a=ours, b=view: a.copy_from(b),
        }
        loops = {name: timed(call, 200, 1e9, settled=False) for name, call in calls.items()}
        yield row(f"Copy of 4 KiB{layout}", *list(calls)[:2], interleave(loops, rounds), 1.0)
        lone = {
            name: alone(call, lambda: None, work_on, samples=10) for name, call in calls.items()
        }
        yield row(f"Copy of 4 KiB{layout}, alone", *list(calls)[:2], interleave(lone, rounds), 1.0)


def fills(rounds):
    tensor = torch.empty(32 << 20, dtype=torch.float64, device="cuda")
    buffer = interop.wrap(tensor)
    calls = {"interop": lambda: buffer.fill(1), "torch": lambda: tensor.fill_(1)}
    times = interleave({name: timed(call, 10, 1e6) for name, call in calls.items()}, rounds)
    yield row("`fill(1)`, 256 MiB of float64", *calls, times, 1.1, "µs")


def downloads(rounds):
    view = cupy.ones((4096, 4096), "float32")[:, ::2]
    buffer = interop.wrap(view)
    calls = {"interop": lambda: np.array(buffer), "cupy.asnumpy": lambda: cupy.asnumpy(view)}
    times = interleave({name: timed(call) for name, call in calls.items()}, rounds)
    yield row("`numpy.array` of 32 MiB, strided", *calls, times, 1.1, "ms")


def pinned_blocks(rounds):
    """Every size is new, and neither cache is warmed but by the first round."""
    mr, sizes = (
        interop.PinnedMemoryResource(),
        np.random.default_rng(0).integers(1 << 20, 128 << 20, 4000).tolist(),
    )
    ours, theirs = itertools.cycle(sizes), itertools.cycle(sizes)
    calls = {
        "interop": lambda: mr.allocate(next(ours)),
        "torch": lambda: torch.empty(next(theirs), dtype=torch.uint8, pin_memory=True),
    }
    first = {name: {"median": timed(call, 200, 1e6)(), "spread": 0} for name, call in calls.items()}
    yield row("Pinned blocks of 1 to 128 MiB, the first 200", *calls, first, 1.1, "µs")
    times = interleave({name: timed(call, 200, 1e6) for name, call in calls.items()}, rounds)
    yield row("Pinned blocks of 1 to 128 MiB", *calls, times, 1.1, "µs")
    mr.trim()


def uploads(rounds):
    array, pool = np.ones(16 << 20, "float32"), interop.DeviceMemoryResource()
    upload = timed(lambda: cupy.asarray(array), 5)

    def installed():
        interop.install(pool, libraries=["cupy"])
        try:
            return upload()
        finally:
            interop.uninstall()

    times = interleave({"interop": installed, "CuPy's pools": upload}, rounds)
    yield row("`cupy.asarray` of 64 MiB under `install`", *times, times, 1.1, "ms")


def measure(rounds):
    for part in (small_copies, fills, downloads, pinned_blocks, uploads):
        yield from part(rounds)
