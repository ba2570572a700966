"""A training step that is half in torch and half in JAX, beside the sum of its halves.

Without a GPU: PYTHONPATH=tests python tests/benchmarks/bridges.py
"""

import time

import jax
import torch
from run import describe
from support import halves
from timing import interleave, row

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIZES = {"cuda": [(8192, 2048), (1024, 1024)], "cpu": [(1024, 1024), (256, 256)]}


def timed(*steps, count=5):
    def sample():
        start = time.perf_counter()
        for step in steps:
            for _ in range(count):
                result = step()
            jax.block_until_ready(result)
            if DEVICE == "cuda":
                torch.cuda.synchronize()
        return (time.perf_counter() - start) / count * 1e3

    return sample


def measure(rounds):
    for rows, width in SIZES[DEVICE]:
        steps = halves.steps(DEVICE, rows, width)
        contenders = {name: timed(steps[name]) for name in ("JAX in torch", "torch in JAX")}
        contenders["its halves"] = timed(steps["torch's half"], steps["JAX's half"])
        times = interleave(contenders, rounds)
        for name in ("JAX in torch", "torch in JAX"):
            yield row(f"{name}, {rows} rows of {width}", name, "its halves", times, 1.15, "ms")


if __name__ == "__main__":
    print(*map(describe, measure(14)), sep="\n")
