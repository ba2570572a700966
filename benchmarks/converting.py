"""convert()."""

import functools

import cupy
import jax
import torch
from support import cuda
from timing import interleave, per_call, row
from transfers import timed

import interop


def calls_beside(work, ours, theirs, target, rounds, settle=cuda.sync, **names):
    names |= {"convert": interop.convert, "torch": torch, "jax": jax, "cupy": cupy}
    calls = {"convert": ours, theirs: theirs}
    times = interleave({k: per_call(call, names, settle) for k, call in calls.items()}, rounds)
    return row(work, *calls, times, target)


def small_calls(rounds):
    batch = {"x": cupy.ones(1024), "y": cupy.ones(8)}
    theirs = "{k: torch.from_dlpack(x) for k, x in batch.items()}"
    yield calls_beside(
        "A dict of two CuPy arrays to torch",
        "convert(batch, 'torch')",
        theirs,
        1.0,
        rounds,
        batch=batch,
    )
    for name, size in (("4 KiB", 1 << 10), ("1 MiB", 1 << 18)):
        t = torch.ones(size, device="cuda")
        yield calls_beside(
            f"`convert` of {name} to NumPy",
            "convert(t, 'numpy')",
            "t.cpu().numpy()",
            1.1,
            rounds,
            t=t,
        )
    for name, size in (("4 KiB", 1 << 10), ("64 MiB", 1 << 24)):
        t, x = torch.ones(size, device="cuda"), jax.numpy.ones(size)
        ours, theirs = "convert(t, 'jax')", "jax.numpy.from_dlpack(t).copy()"
        ready = ".block_until_ready()"
        yield calls_beside(
            f"A copy of {name} into JAX", ours + ready, theirs + ready, 1.2, rounds, t=t
        )
        ours, theirs = "convert(x, 'torch')", "torch.from_dlpack(x).clone()"
        yield calls_beside(f"A copy of {name} out of JAX", ours, theirs, 1.2, rounds, x=x)


def large_calls(rounds):
    whole = torch.ones(64 << 20)
    state = {str(n): torch.ones(1 << 20) for n in range(64)}
    whole_there, state_there = interop.convert((whole, state), "torch", device="cuda")
    for way, one, many, device, target in (
        ("up", whole, state, "cuda", 1 / 4),
        ("down", whole_there, state_there, "cpu", 1 / 5),
    ):
        calls = {
            "one array": functools.partial(interop.convert, one, "torch", device=device),
            "64 arrays": functools.partial(interop.convert, many, "torch", device=device),
            "torch": functools.partial(one.to, device),
            "torch, 64 arrays": lambda many=many, device=device: [
                x.to(device) for x in many.values()
            ],
        }
        times = interleave({name: timed(call, 1) for name, call in calls.items()}, rounds)
        yield row(f"`convert` of 256 MiB {way}", "one array", "torch", times, target, "ms")
        yield row(f"A state dict of 256 MiB {way}", "64 arrays", "one array", times, 1.0, "ms")


def small_arrays(rounds):
    tensors = [torch.ones(8 + n) for n in range(200)]
    calls = {
        "convert": lambda: interop.convert(tensors, "torch", device="cuda"),
        "a loop of .cuda()": lambda: [tensor.cuda() for tensor in tensors],
    }
    times = interleave({name: timed(call, 5) for name, call in calls.items()}, rounds)
    return row("200 small host arrays to the GPU", *calls, times, 1.0, "ms")


def measure(rounds):
    yield from small_calls(rounds)
    yield small_arrays(rounds)
    yield from large_calls(rounds)
