"""What an op and the C API cost their callers."""

from pathlib import Path

import cupy
import nanobind
import torch
import tvm_ffi.testing
from support import extension
from timing import interleave, per_call, row

import interop

KERNEL = cupy.RawKernel('extern "C" __global__ void nothing(float*, const float*) {}', "nothing")


def recipe(kernel):
    """An op, the unsafe recipe by hand, and that recipe as a torch operator."""

    @interop.op(out=lambda x: (x.shape, x.dtype))
    def ours(_stream, out, x):
        kernel(out.to_cupy(), x.to_cupy())

    def by_hand(x: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(x)
        with cupy.cuda.Stream.from_external(torch.cuda.current_stream()):
            kernel(cupy.from_dlpack(out), cupy.from_dlpack(x))
        return out

    operator = torch.library.custom_op(f"benchmark::{kernel.__name__}", by_hand, mutates_args=())
    return {"interop": ours, "by hand": by_hand, "torch.library.custom_op": operator}


def no_launch(*_):
    pass


def launch(*arrays):
    KERNEL((1,), (1,), arrays)


def settle():
    torch.cuda.synchronize()
    interop.drain()


def compare(work, functions, statement, rounds, target, **names):
    contenders = {
        name: per_call(statement, {"function": function, **names}, settle)
        for name, function in functions.items()
    }
    return row(work, *list(functions)[:2], interleave(contenders, rounds), target)


def arguments_module():
    root = Path(nanobind.source_dir()).parent
    command = [*extension.CXX[:3], "-O3", "-DNDEBUG", "-std=c++17", "-fno-strict-aliasing"]
    command += ["-fvisibility=hidden", "-I", root / "include", "-I", root / "ext/robin_map/include"]
    sources = [Path(__file__).with_name("arguments.cpp"), root / "src/nb_combined.cpp"]
    return extension.load("arguments", [*command, *sources])


def measure(rounds):
    x = torch.ones(1 << 18, device="cuda")
    bare = recipe(no_launch)
    yield compare("An op on a tensor", bare, "function(x)", rounds, 0.5, x=x)
    yield compare("An op, on its own result", bare, "function(function(x))", rounds, 0.5, x=x)
    with torch.cuda.stream(torch.cuda.Stream()):
        yield compare("An op, on a side stream", bare, "function(x)", rounds, 0.5, x=x)
    yield compare("An op, with a launch", recipe(launch), "function(x)", rounds, None, x=x)

    module = arguments_module()
    takers = {
        "interop": module.by_interop,
        "nb::ndarray": module.by_ndarray,
        "tvm-ffi": tvm_ffi.get_global_func("testing.nop"),
    }
    yield compare("C: take a tensor", takers, "function(x, 0)", rounds, 0.5, x=x)
    yield compare("C: take a tensor to write", takers, "function(x, 1)", rounds, 0.5, x=x)
    yield compare(
        "C: take a CuPy array", takers, "function(x, 0)", rounds, None, x=cupy.ones(1 << 17)
    )
