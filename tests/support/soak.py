"""Random hand-overs among four libraries, on several threads and streams, with checksums.

python -m support.soak interop|plain SEED prints how many checksums were wrong, and of how many.
"""

import contextlib
import random
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import cupy
import jax
import torch
from numba import cuda as numba

import interop
from support import cuda

THREADS, ROUNDS, SIZES, CAP = 4, 500, (1 << 14, 1 << 18, 1 << 22), 1 << 30


@numba.jit
def numba_fill(array, value):
    for i in range(numba.grid(1), array.size, numba.gridsize(1)):
        array[i] = value


@numba.jit
def numba_sum(array, totals, slot):
    total = 0
    for i in range(numba.grid(1), array.size, numba.gridsize(1)):
        total += array[i]
    numba.atomic.add(totals, slot, total)


class Cupy:
    name, take = "cupy", staticmethod(cupy.from_dlpack)

    def __init__(self):
        self.stream = cupy.cuda.Stream(non_blocking=True)

    def current(self):
        return self.stream

    def make(self, size, value):
        return cupy.full(size, value, "int32")

    def fill(self, array, value):
        array.fill(value)

    def checksum(self, array):
        return array.sum().item


class Torch(Cupy):
    name, take = "torch", staticmethod(torch.from_dlpack)

    def __init__(self):
        self.stream = torch.cuda.Stream()

    def current(self):
        return torch.cuda.stream(self.stream)

    def make(self, size, value):
        return torch.full((size,), value, dtype=torch.int32, device="cuda")

    def fill(self, array, value):
        array.fill_(value)


class Numba:
    name, take, current = "numba", staticmethod(numba.as_cuda_array), contextlib.nullcontext

    def __init__(self):
        self.stream, self._slot = numba.stream(), -1
        self._totals = numba.to_device([0] * (ROUNDS + 20))

    def make(self, size, value):
        array = numba.device_array(size, "int32", stream=self.stream)
        self.fill(array, value)
        return array

    def fill(self, array, value):
        numba_fill[128, 128, self.stream](array, value)

    def checksum(self, array):
        self._slot = slot = self._slot + 1
        numba_sum[128, 128, self.stream](array, self._totals, slot)
        return lambda: self._totals[slot]


class Jax:
    name, take, current, stream = (
        "jax",
        staticmethod(jax.numpy.from_dlpack),
        contextlib.nullcontext,
        None,
    )

    def make(self, size, value):
        return jax.numpy.full(size, value, "int32")

    def checksum(self, array):
        return array.sum().item


def libraries():
    return [Cupy(), Torch(), Numba(), Jax(), Cupy(), Torch()]


def hand_over(array, producer, consumer, ours):
    if not ours:
        with producer.current(), consumer.current():
            return consumer.take(cupy.asarray(array) if producer.name == "numba" else array)
    with producer.current():
        buffer = interop.wrap(array)
    return getattr(buffer, f"to_{consumer.name}")(stream=consumer.stream)


def one_round(rng, everyone, ours):
    """A function that gives the checksum, and what that should be."""

    def dawdle(library):
        if library.stream is not None and rng.random() < 0.5:
            cuda.Latch(library.stream, patience=rng.random() * 0.001)

    producer, reader = rng.choice(everyone), rng.choice(everyone)
    size, value = rng.choice(SIZES), rng.randrange(1, 100)
    with producer.current():
        dawdle(producer)
        array = producer.make(size, value)
    expected = size * value
    # Writes to the second half through aliases, which are dropped before the read.
    for _ in range(0 if producer.name == "jax" else rng.randrange(3)):
        writer = rng.choice([one for one in everyone if one.name != "jax"])
        alias, new = hand_over(array[size // 2 :], producer, writer, ours), rng.randrange(1, 100)
        with writer.current():
            dawdle(writer)
            writer.fill(alias, new)
        expected = size // 2 * (value + new)
        del alias
    taken = hand_over(array, producer, reader, ours)
    with reader.current():
        dawdle(reader)
        return reader.checksum(taken), expected


def work(seed, everyone, ours):
    cuda.prepare()
    rng = random.Random(seed)
    return [one_round(rng, everyone, ours) for _ in range(ROUNDS)]


def main(mode, seed):
    warnings.simplefilter("ignore", UserWarning)
    warnings.simplefilter("error", interop.CleanupWarning)
    cuda.prepare()
    for library in libraries()[:4]:  # compiles everything, on one thread
        for size in SIZES:
            library.checksum(library.make(size, 1))()
    cupy.get_default_memory_pool().set_limit(CAP)
    torch.cuda.set_per_process_memory_fraction(CAP / torch.cuda.mem_get_info()[1])
    with ThreadPoolExecutor(THREADS) as pool:
        jobs = [pool.submit(work, seed + n, libraries(), mode == "interop") for n in range(THREADS)]
    checks = [check for job in jobs for check in job.result()]
    cuda.sync()
    print(sum(int(checksum()) != expected for checksum, expected in checks), len(checks))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
