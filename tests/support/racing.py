"""Runs a file of racy programs, or their twins: FILE racy|fixed [held] [sanitized] [streams]

Each returns an array, which should be N times `value` in sum. Comments mark the lines that a
finding must name. With `held`, latches make the races go wrong. It prints which were right, or with
`sanitized`, which torch's sanitizer objected to. `streams` adds the streams that they can name.
"""

import gc
import json
import sys
import warnings

import cupy
import torch

import interop
from support import cuda

N = 1 << 16
GRID = (N // 256, 256)
PROGRAMS = []
is_held, value, running = False, 1, None


def program(function):
    PROGRAMS.append(function)


def hold(stream):
    if is_held:
        cuda.Latch(stream, patience=0.1)


def ones(*shape):
    tensor = torch.ones(shape or N, device="cuda")
    torch.cuda.synchronize()
    return tensor


warnings.simplefilter("error", RuntimeWarning)
cuda.prepare()
side = cuda.independent(torch.cuda.Stream, 1)
other = cupy.cuda.Stream(non_blocking=True)
stream = cuda.independent(lambda: cupy.cuda.Stream(non_blocking=True), 1, side, other)


def named_streams():
    """The handle of each stream that the programs can name."""
    names = globals() | vars(sys.modules["__main__"])
    names["capture"] = torch.cuda.graph.default_capture_stream
    kinds = torch.cuda.Stream, cupy.cuda.Stream, cuda.RawStream
    handles = {name: cuda.handle_of(it) for name, it in names.items() if isinstance(it, kinds)}
    return {name: handle for name, handle in handles.items() if handle} | {"default": 1}


def _is_right(function):
    total = function("fixed" in sys.argv)
    cuda.sync()
    total = total.copy_to_host() if hasattr(total, "copy_to_host") else total
    return float(total.sum()) == N * value


def _is_flagged(function):
    from torch.cuda import _sanitizer

    torch.cuda.synchronize()
    try:
        _is_right(function)
    except _sanitizer.CUDASanitizerErrors:
        return True
    return False


def main(second_value=1):
    """A block that is read too soon may still have the right value from the first turn."""
    global is_held, value, running
    verdict = _is_flagged if "sanitized" in sys.argv else _is_right
    verdicts = {}
    for function in PROGRAMS:
        running = function.__name__
        interop.drain()
        gc.collect(0)
        cuda.sync()
        torch.cuda.empty_cache()
        cupy.get_default_memory_pool().free_all_blocks()
        # The first turn compiles and loads, which would wait for a latch.
        for is_held, value in ((False, 1), ("held" in sys.argv, second_value)):  # noqa: B007
            verdicts[function.__name__] = verdict(function)
            interop.drain()
    print(json.dumps([verdicts, named_streams()] if "streams" in sys.argv else verdicts))
