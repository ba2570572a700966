"""Hand-overs between the libraries, with interop and without, and the memory that they take.

Import this in a process of its own, and call start() before anything uses the GPU.
"""

import contextlib
import functools
import itertools
import time

import cupy
import jax
import torch
from numba import cuda as numba

import interop
from interop import _native
from support import cuda

BLOCK = 64 << 20
WAYS = ("alone", "on torch's", "on ours", "all on ours")
OWNERS, CONSUMERS = ("torch", "cupy", "jax"), ("cupy", "torch", "numba", "jax")
PAIRS = list(itertools.product(OWNERS, CONSUMERS))
FOREIGN = [pair for pair in PAIRS if pair[0] != pair[1]]
MAKE = {
    "torch": lambda: torch.ones(BLOCK // 4, device="cuda"),
    "cupy": lambda: cupy.ones(BLOCK // 4, "float32"),
    "jax": lambda: jax.numpy.ones(BLOCK // 4, "float32"),
}
PLAIN = {
    "cupy": cupy.from_dlpack,
    "torch": torch.from_dlpack,
    "numba": numba.as_cuda_array,
    "jax": jax.numpy.from_dlpack,
}
way = None


def start(chosen):
    global way
    way = chosen
    if way == "on torch's":
        interop.install()
    _install_ours(None)
    cuda.prepare()


def _install_ours(limit):
    if way.endswith("on ours"):
        mr = interop.LimitResource(interop.DeviceMemoryResource(), limit or 1 << 40)
        interop.install(mr, libraries=["cupy", "numba"] + ["torch"] * (way == "all on ours"))
        return mr


def pool_of(owner):
    if owner == "jax" or way == "alone":
        return owner
    return "ours" if way == "all on ours" or (way, owner) == ("on ours", "cupy") else "torch"


def live_bytes(owner):
    """Without a call that would move a held block along."""
    if (pool := pool_of(owner)) == "jax":
        jax.live_arrays()
        return jax.devices()[0].memory_stats()["bytes_in_use"]
    if pool == "torch":
        return torch.cuda.memory_allocated()
    return cupy.get_default_memory_pool().used_bytes() if pool == "cupy" else _native.unreturned()


def empty_caches():
    cuda.sync()
    if way != "all on ours":  # where it would be a call into interop
        torch.cuda.empty_cache()
    cupy.get_default_memory_pool().free_all_blocks()


def seconds_until_back(owner, level, patience=5):
    start = time.perf_counter()
    empty_caches()
    while live_bytes(owner) > level + BLOCK // 2:
        assert time.perf_counter() - start < patience, f"{owner}'s memory has not come back"
        time.sleep(0.001)
    return time.perf_counter() - start


@contextlib.contextmanager
def watching(owner, cap=None):
    """Yields a function that gives the blocks that the owner's pool has needed since the start."""
    pool, level = pool_of(owner), live_bytes(owner)
    room = cap and cap * BLOCK + (8 << 20)
    mr = _install_ours(room if pool == "ours" else None)
    empty_caches()
    gauge = {
        "torch": torch.cuda.memory_reserved,
        "cupy": cupy.get_default_memory_pool().total_bytes,
        "jax": functools.partial(live_bytes, "jax"),
        "ours": lambda: mr.peak_bytes,
    }[pool]
    base = gauge()

    def set_cap(limit):
        if pool == "torch":
            total = torch.cuda.mem_get_info()[1]
            torch.cuda.set_per_process_memory_fraction(limit / total if limit else 1.0)
        elif pool == "cupy":
            cupy.get_default_memory_pool().set_limit(limit)

    samples = []

    def needed(final=False):
        if final or pool != "ours":  # asking ours is a call into interop
            samples.append(round((gauge() - base) / BLOCK))
        return max(samples, default=0)

    if cap:
        set_cap(base + room)
    try:
        yield needed
    finally:
        set_cap(0)
        _install_ours(None)
    seconds_until_back(owner, level)


def export(array, consumer, stream=None):
    return getattr(interop.wrap(array), f"to_{consumer}")(stream=stream)


def step(owner, consumer, ours, stream, needed):
    """Hands one array over, to a consumer that takes some milliseconds."""
    array = MAKE[owner]()
    needed()
    cuda.Latch(1, patience=0.004 if stream is None else 0)
    taken = export(array, consumer, stream) if ours else PLAIN[consumer](array)
    if consumer == "jax":
        taken.sum().block_until_ready()  # or JAX itself keeps every array that it has queued
        # Its own thread lets go of the sum's input a moment later, and before it ends this.
        jax.numpy.zeros(()).block_until_ready()
    cuda.Latch(stream or 1, patience=0.001 if stream is None else 0.005)


def peak_blocks(owner, consumer, ours, stream=None, cap=None, steps=12):
    level = live_bytes(owner)
    step(owner, consumer, ours, stream, lambda: None)  # compiles and loads
    seconds_until_back(owner, level)
    with watching(owner, cap) as needed:
        for _ in range(steps):
            step(owner, consumer, ours, stream, needed)
        return needed(final=True)
