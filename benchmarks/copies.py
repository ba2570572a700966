"""The copy kernels' speed, as a share of the driver's plain copy of as many bytes."""

import functools
import statistics
import time

import cupy
import jax
import torch
from support import cuda
from support.random_layouts import Case, random_cases
from timing import interleave, row

import interop

ALL = slice(None)
NAMED = {
    "Transposed float32": Case((8192, 8192), "float32", (ALL,) * 2, (1, 0)),
    "Transposed float16": Case((8192, 16384), "float16", (ALL,) * 2, (1, 0)),
    "NCHW to NHWC, float16": Case((128, 64, 128, 128), "float16", (ALL,) * 4, (0, 2, 3, 1)),
    "HWC to CHW, 3 channels of uint8": Case((8192, 10922, 3), "uint8", (ALL,) * 3, (2, 0, 1)),
    "3-D crop of float32, unaligned": Case(
        (410, 410, 410), "float32", (slice(1, -2),) * 3, (0, 1, 2)
    ),
}
ODD = {
    "5-D permutation of float32, odd lengths": Case(
        (31, 33, 35, 37, 101), "float32", (ALL,) * 5, (4, 2, 0, 3, 1)
    ),
    "Transposed uint8, odd lengths": Case((20011, 25013), "uint8", (ALL,) * 2, (1, 0)),
}
RANDOM = random_cases(seed=2026, count=64, nbytes=64 << 20)
SCRATCH = torch.zeros(128 << 20, dtype=torch.uint8, device="cuda")


def on_device(call, loop):
    """Microseconds on the GPU: for each call of a loop, or for one call from a cold cache."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    calls = 4 if loop else 1

    def sample():
        torch.cuda._sleep(calls * 200_000)  # so that the host is ahead
        call() if loop else SCRATCH.zero_()
        start.record()
        for _ in range(calls):
            call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / calls

    return sample


def torch_copy(case, whole, target):
    """torch has no negative strides. Its flip() is a copy, and is enough if the axes stay."""
    steps = [range(n)[part] for n, part in zip(case.shape, case.index, strict=True)]
    flipped = [axis for axis, step in enumerate(steps) if step.step < 0]
    view = whole[tuple(slice(min(s[0], s[-1]), max(s[0], s[-1]) + 1, abs(s.step)) for s in steps)]
    if not flipped:
        return functools.partial(target.copy_, view.permute(case.axes))
    if list(case.axes) == sorted(case.axes):
        return lambda: view.flip(flipped)
    return lambda: target.copy_(view.flip(flipped).permute(case.axes))


def contenders(case):
    whole = torch.empty(case.shape, dtype=getattr(torch, case.dtype), device="cuda")
    whole.view(torch.uint8).random_(0, 64)  # never a NaN
    source, cupy_source = case.cut(interop.wrap(whole)), case.cut(cupy.from_dlpack(whole))
    out = whole.new_zeros(source.shape)
    target, cupy_target = interop.wrap(out), cupy.from_dlpack(out)
    target.copy_from(source)
    ours = out.clone()
    torch_call = torch_copy(case, whole, out)
    assert torch.equal(ours, torch_call()), case
    plain = out.data_ptr(), whole.data_ptr(), target.nbytes, 1
    return {
        "interop": lambda: target.copy_from(source),
        "CuPy": lambda: cupy.copyto(cupy_target, cupy_source),
        "torch": torch_call,
        "plain copy": lambda: cuda.call("cuMemcpyDtoDAsync", *plain),
    }


def shares(case, rounds):
    calls, found = contenders(case), {}
    for manner in ("loop", "cold"):
        samples = {name: on_device(call, manner == "loop") for name, call in calls.items()}
        times = interleave(samples, rounds)
        plain = times.pop("plain copy")["median"]
        found[manner] = {name: round(plain / t["median"], 3) for name, t in times.items()}
    return found


def compilers_shares(case, rounds):
    """XLA has a stream of its own, so these are timed on the host, over a loop that hides it."""
    whole = torch.ones(case.shape, dtype=getattr(torch, case.dtype), device="cuda")
    in_jax, spare = jax.numpy.ones(case.shape, case.dtype), whole[case.index].clone()
    torch.compiler.reset()
    inductor = torch.compile(lambda x: x[case.index].permute(case.axes).contiguous(), dynamic=False)
    xla, plain = jax.jit(case.cut), (spare.data_ptr(), whole.data_ptr(), spare.nbytes, 1)

    def sample(call):
        start = time.perf_counter()
        for _ in range(40):
            last = call()
        jax.block_until_ready(last)
        cuda.sync()
        return time.perf_counter() - start

    calls = {
        "Inductor": lambda: inductor(whole),
        "XLA": lambda: xla(in_jax),
        "plain copy": lambda: cuda.call("cuMemcpyDtoDAsync", *plain),
    }
    times = interleave({k: functools.partial(sample, call) for k, call in calls.items()}, rounds)
    floor = times.pop("plain copy")["median"]
    return {name: round(floor / each["median"], 3) for name, each in times.items()}


def as_row(work, found, least, **details):
    """Times are in plain copies, so the target is the inverse of the least share."""
    times = {name: {"median": 1 / share, "spread": 0} for name, share in found["loop"].items()}
    times["plain copy"] = {"median": 1, "spread": 0}
    target = least and round(1 / least, 3)
    return row(f"Copy: {work}", "interop", "plain copy", times, target, "copies") | {
        "shares": found,
        **details,
    }


def measure(rounds):
    for work, case in (NAMED | ODD).items():
        named = shares(case, rounds)
        named["loop"] |= compilers_shares(case, rounds)
        yield as_row(work, named, 0.8 if work in ODD else 0.85)
    found = [(case, shares(case, rounds)) for case in RANDOM]
    for work, gaps, least in (("with no gaps", False, 0.8), ("with gaps", True, None)):
        cases = {str(case): one for case, one in found if case.has_gaps == gaps}
        means = {
            manner: {
                name: statistics.geometric_mean(one[manner][name] for one in cases.values())
                for name in ("interop", "CuPy", "torch")
            }
            for manner in ("loop", "cold")
        }
        yield as_row(f"{len(cases)} random layouts {work}", means, least, cases=cases)
    pairs = [(s["interop"], max(s["CuPy"], s["torch"])) for _, one in found for s in one.values()]
    worst = max(pairs, key=lambda pair: pair[1] / pair[0])
    names = "interop", "the better peer"
    times = {
        name: {"median": 1 / share, "spread": 0} for name, share in zip(names, worst, strict=True)
    }
    yield row("The worst random layout", *names, times, 1.05, "copies")
