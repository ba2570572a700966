"""How the cost of a call changes with live buffers, streams and threads, and the budgets."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import cupy
import torch  # noqa: F401  so that install() draws on its allocator
from support import cuda
from timing import children_in_turn, interleave, per_call, row

import interop

STEPS = 20_000


def mixed_sizes(count):
    rng = random.Random(0)
    return [int(2 ** rng.uniform(6, 16)) for _ in range(count)]


def churn(live, streams=1, allocate=None):
    """Replaces the oldest of `live` buffers, with mixed sizes, on each stream in turn."""
    allocate = allocate or interop.DeviceMemoryResource().allocate
    on = [interop.Stream() for _ in range(streams)]
    sizes = mixed_sizes(live + 4 * STEPS)
    plan = [(index % live, size, on[index % streams]) for index, size in enumerate(sizes)]

    def sample():
        buffers = [allocate(size, stream=stream) for _, size, stream in plan[:live]]
        for slot, size, stream in plan[live:-STEPS]:  # until the cache has settled
            buffers[slot] = allocate(size, stream=stream)
        steps, start = plan[-STEPS:], time.perf_counter()
        for slot, size, stream in steps:
            buffers[slot] = allocate(size, stream=stream)
        return (time.perf_counter() - start) / STEPS * 1e9

    return sample


def cupy_block(size, stream):
    return cupy.cuda.alloc(size)


def threads(count):
    allocate = interop.DeviceMemoryResource().allocate

    def work(stream):
        for _ in range(8 * STEPS // count):
            allocate(1 << 20, stream=stream)

    def sample():
        start = time.perf_counter()
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(work, [interop.Stream() for _ in range(count)]))
        return (time.perf_counter() - start) / (8 * STEPS) * 1e9

    return sample


def wraps(live):
    """Wraps slices at random places among `live` others, each of which has a Buffer."""
    whole, rng = cupy.zeros(live * 2 * 16, "uint8"), random.Random(0)
    others = [whole[start : start + 16] for start in range(0, whole.size, 32)]
    starts = [rng.randrange(live) * 32 + 16 for _ in range(1000)]

    def sample():
        kept = [interop.wrap(other) for other in others]
        slices, begin = [whole[start : start + 16] for start in starts], time.perf_counter()
        while slices:
            interop.wrap(slices.pop()).to_cupy()
        return (time.perf_counter() - begin) / len(starts) * 1e9 if kept else None

    return sample


def views(live):
    """Hands a column of an array over, among `live` others that all overlap it."""
    table = cupy.zeros((8, live + 500), "float32")

    def sample():
        kept = [interop.wrap(table[:, column]).to_torch() for column in range(live)]
        columns, begin = [table[:, live + each] for each in range(500)], time.perf_counter()
        while columns:
            interop.wrap(columns.pop()).to_torch()
        return (time.perf_counter() - begin) / 500 * 1e9 if kept else None

    return sample


IMPORTS = """
import json, sys, time, cupy, torch, interop
interop.protect()
array = cupy.zeros(8)
kept = [torch.from_dlpack(array) for _ in range(int(sys.argv[1]))]
for _ in sys.stdin:
    start = time.perf_counter()
    for index in range(500):
        kept[index] = torch.from_dlpack(array)
    print(json.dumps([(time.perf_counter() - start) / 500 * 1e9]), flush=True)
"""


def after_streams(count):
    """`wrap().to_numba()` under plain install(), once that many CuPy streams have come and gone."""

    def sample():
        interop.install(libraries=["cupy"])
        for _ in range(count):
            with cupy.cuda.Stream(non_blocking=True):
                cupy.empty(8)
        names = {"wrap": interop.wrap, "array": cupy.empty(8)}
        taken = per_call("wrap(array).to_numba()", names, interop.drain)()
        interop.default_resource().trim(), interop.uninstall()
        return taken

    return sample


def budgets():
    """The most that was held, and cached, while a latched reader got 4 GiB in mixed sizes."""
    cuda.prepare()
    mr, producer, reader = interop.DeviceMemoryResource(), interop.Stream(), interop.Stream()
    mr.allocate(5 << 30, stream=producer)  # growing the pool may wait for the latch
    interop.configure(max_held_bytes=1 << 30)
    held = cached = 0
    with cuda.Latch(reader, patience=10):
        for size in mixed_sizes(900):
            mr.allocate(size << 9, stream=producer).record_stream(reader)
            held = max(held, sum(share.held for share in interop.report().shares))
            cached = max(cached, interop._native.cache_bytes(0))
    cuda.sync()
    interop.drain()
    for work, most, budget in (("Held", held, 1 << 30), ("Cached", cached, 256 << 20)):
        times = {"most": most / 2**20, "budget": budget / 2**20}
        times = {name: {"median": value, "spread": 0} for name, value in times.items()}
        yield row(f"{work} bytes", "most", "budget", times, 1.0, "MiB")


def measure(rounds):
    live = {"100,000": churn(100_000), "1,000": churn(1000)}
    live |= {f"CuPy's pool, {count:,}": churn(count, 1, cupy_block) for count in (100_000, 1000)}
    for work, target, contenders in (
        ("Live buffers", 1.2, live),
        ("Live ranges", 1.2, {"100,000": wraps(100_000), "1,000": wraps(1000)}),
        ("Live views", 2, {"20,000": views(20_000), "2,000": views(2000)}),
        ("Past streams", 1.2, {"10,000": after_streams(10_000), "0": after_streams(0)}),
        ("Streams", 1.2, {"64": churn(1024, 64), "1": churn(1024)}),
        ("Threads, per call of all together", None, {"8": threads(8), "1": threads(1)}),
    ):
        yield row(work, *list(contenders)[:2], interleave(contenders, rounds // 2), target)
        interop.DeviceMemoryResource().trim()
    commands = {f"{count:,}": ["-Pc", IMPORTS, str(count)] for count in (30_000, 3000)}
    yield row("Live imports under `--safe`", *commands, *children_in_turn(commands, rounds), 2)
    yield from budgets()
