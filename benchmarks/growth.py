"""Growing 1 GiB to 2 GiB: the time until the larger buffer is ready, and the peak of memory."""

import threading
import time

from cuda import core
from support import cuda
from timing import interleave, row

import interop

GIB = 1 << 30


def used():
    free, total = cuda.call("cuMemGetInfo")
    return total - free


def by_growing(**options):
    mr = interop.VirtualMemoryResource(**options)
    return lambda: mr.allocate(GIB), lambda small: mr.grow(small, 2 * GIB)


def by_copying():
    mr = interop.DeviceMemoryResource()

    def grow(small):
        large = mr.allocate(2 * GIB)
        large.view(shape=GIB).copy_from(small)
        return large

    return lambda: mr.allocate(GIB), grow


def by_cuda_core():
    device = core.Device(0)
    device.set_current()
    mr = core.VirtualMemoryResource(device)
    return lambda: mr.allocate(GIB), lambda small: mr.modify_allocation(small, 2 * GIB)


def clear():
    interop.drain()
    interop.DeviceMemoryResource().trim()
    cuda.sync()


def timed(allocate, grow, warm=False):
    def sample():
        clear()
        if warm:
            grow(allocate())
        small = allocate()
        cuda.sync()
        start = time.perf_counter()
        _large = grow(small)
        cuda.sync()
        return (time.perf_counter() - start) * 1e6

    return sample


def peak(allocate, grow):
    """As the driver counts it, watched from a second thread."""

    def watch(seen, done):
        with cuda.inside(cuda.primary()):
            while not done.is_set():
                seen.append(used())

    def sample():
        clear()
        before, seen, done = used(), [], threading.Event()
        small = allocate()
        (watcher := threading.Thread(target=watch, args=(seen, done))).start()
        _large = grow(small)
        cuda.sync()
        done.set(), watcher.join()
        return (max([*seen, used()]) - before) / 2**20

    return sample


def measure(rounds):
    ways = {
        "interop": by_growing(),
        "allocate and copy": by_copying(),
        "interop, remapping": by_growing(reserve=GIB),
        "cuda.core": by_cuda_core(),
    }
    timers = {name: timed(*way) for name, way in ways.items()}
    timers["allocate and copy, from a pool that has the room"] = timed(*by_copying(), warm=True)
    peaks = {name: peak(*way) for name, way in ways.items()}
    for work, contenders, unit in (("time", timers, "µs"), ("peak memory", peaks, "MiB")):
        results = interleave(contenders, rounds)
        yield row(f"Growth, {work}", "interop", "allocate and copy", results, None, unit)
