"""convert() and prefetch()."""

import functools
import time

import cupy
import numpy as np
import torch
from support import cuda
from timing import interleave, per_call, row
from transfers import timed

import interop

STEPS = 24


def one_array(rounds):
    names = {"interop": interop, "a": cupy.ones(1024)}
    calls = {"convert": "interop.convert(a, 'torch')", "wrap": "interop.wrap(a).to_torch()"}
    times = interleave({k: per_call(call, names, cuda.sync) for k, call in calls.items()}, rounds)
    return row("`convert` of one array", *calls, times, 1 + 2000 / times["wrap"]["median"])


def small_arrays(rounds):
    tensors = [torch.ones(8 + n) for n in range(200)]
    calls = {
        "convert": lambda: interop.convert(tensors, "torch", device="cuda"),
        "a loop of .cuda()": lambda: [tensor.cuda() for tensor in tensors],
    }
    times = interleave({name: timed(call, 5) for name, call in calls.items()}, rounds)
    return row("200 small host arrays to the GPU", *calls, times, 0.5, "ms")


def training(rounds, name, batches, layers):
    weight = torch.randn(4096, 4096, device="cuda")
    ready = interop.convert(next(iter(batches)), "torch", device="cuda")

    def step_time(source, layers):
        """From the end of the first step, whose upload nothing can hide, to that of the last."""
        start = None
        for x in source:
            for _ in range(layers):
                x = x @ weight
            if start is None:
                torch.cuda.current_stream().synchronize()
                start = time.perf_counter()
        cuda.sync()
        return (time.perf_counter() - start) * 1e3 / (STEPS - 1)

    upload = functools.partial(interop.convert, to="torch", device="cuda")
    calls = {
        "prefetch": lambda: step_time(interop.prefetch(batches, "torch"), layers),
        "compute alone": lambda: step_time([ready] * STEPS, layers),
        "transfer alone": lambda: step_time(map(upload, batches), 0),
    }
    times = interleave(calls, rounds)
    longer = max(list(calls)[1:], key=lambda each: times[each]["median"])
    return row(f"A step of {layers} layers, fed by {name}", "prefetch", longer, times, 1.05, "ms")


def measure(rounds):
    yield one_array(rounds)
    yield small_arrays(rounds)
    arrays = [np.ones((2048, 4096), "float32")] * STEPS
    sources = {"NumPy": arrays}
    for name, pin in (("a DataLoader", False), ("a pinned DataLoader", True)):
        options = {"num_workers": 4, "persistent_workers": True, "pin_memory": pin}
        sources[name] = torch.utils.data.DataLoader(arrays, None, **options)
    for name, batches in sources.items():
        for layers in (1, 8):
            yield training(rounds, name, batches, layers)
