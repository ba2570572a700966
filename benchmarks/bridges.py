"""A training step that is half in torch and half in JAX, beside the sum of its halves.

Without a GPU: PYTHONPATH=tests python benchmarks/bridges.py
"""

import time

import jax
import torch
from run import describe
from support import halves
from timing import interleave, row

import interop

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIZES = {"cuda": [(8192, 2048), (1024, 1024)], "cpu": [(1024, 1024), (256, 256)]}


def swing(angle, speed, pull):
    speed = speed - 0.01 * pull * jax.numpy.sin(angle)
    return angle + 0.01 * speed, speed


class ByHand(torch.autograd.Function):
    forward_pass = jax.jit(swing)
    backward_pass = jax.jit(lambda inputs, upstream: jax.vjp(swing, *inputs)[1](upstream))

    @staticmethod
    def forward(ctx, *tensors):
        ctx.inputs = [jax.dlpack.from_dlpack(each.detach()) for each in tensors]
        return tuple(map(torch.from_dlpack, ByHand.forward_pass(*ctx.inputs)))

    @staticmethod
    def backward(ctx, *upstream):
        given = tuple(jax.dlpack.from_dlpack(each.contiguous()) for each in upstream)
        return tuple(map(torch.from_dlpack, ByHand.backward_pass(ctx.inputs, given)))


def simulator_steps():
    inputs = [torch.rand(1024, device=DEVICE, requires_grad=True) for _ in range(3)]

    def step(function):
        angle, speed = function(*inputs)
        return torch.autograd.grad((angle * speed).sum(), inputs)

    functions = {"interop": interop.bridge(jax.jit(swing), "jax"), "DLPack by hand": ByHand.apply}
    return {name: lambda each=each: step(each) for name, each in functions.items()}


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
            target = 1.05 if name == "JAX in torch" and rows == SIZES[DEVICE][0][0] else 1.15
            yield row(f"{name}, {rows} rows of {width}", name, "its halves", times, target, "ms")
    contenders = {name: timed(step, count=200) for name, step in simulator_steps().items()}
    yield row("A small step of a simulator", *contenders, interleave(contenders, rounds), 1.2, "ms")


if __name__ == "__main__":
    print(*map(describe, measure(14)), sep="\n")
