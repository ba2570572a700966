"""An op in the place of ReLU, beside an autograd.Function that launches the same kernels."""

import copy
import time

import cupy
import jax
import torch
import torchvision
import triton
import triton.language as tl
from timing import interleave, per_call, row

import interop

FORWARD = cupy.ElementwiseKernel("T x", "T out", "out = max(x, T(0))", "relu")
BACKWARD = cupy.ElementwiseKernel("T y, T g", "T out", "out = y > 0 ? g : T(0)", "relu_back")
as_op = interop.op(out=lambda x, *_: (x.shape, x.dtype), order="K", batched=True)


def flat(array):
    """Its values in the order of its memory."""
    return array.ravel("K")


@as_op
def relu(_stream, out, x):
    FORWARD(flat(x.to_cupy()), flat(out.to_cupy()))


@as_op
def relu_back(_stream, out, result, upstream):
    BACKWARD(flat(result.to_cupy()), flat(upstream.to_cupy()), flat(out.to_cupy()))


@relu.gradient(needs="out")
def _(upstream, out):
    return relu_back(out, upstream)


def launch(kernel, *inputs):
    out = torch.empty_like(inputs[0])
    with cupy.cuda.Stream.from_external(torch.cuda.current_stream()):
        kernel(*(flat(cupy.from_dlpack(each.detach())) for each in (*inputs, out)))
    return out


class ByHand(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(out := launch(FORWARD, x))
        return out

    @staticmethod
    def backward(ctx, upstream):
        (out,) = ctx.saved_tensors
        if upstream.stride() != out.stride():
            upstream = torch.empty_like(out).copy_(upstream)
        return launch(BACKWARD, out, upstream)


@triton.jit
def triton_relu(out, x, count):
    index = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out + index, tl.maximum(tl.load(x + index, index < count), 0), index < count)


@as_op
def relu_in_triton(_stream, out, x):
    triton_relu[(x.size + 1023) // 1024,](out, x, x.size)


@triton.jit
def triton_relu_back(out, result, upstream, count):
    index = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    is_on = tl.load(result + index, index < count) > 0
    tl.store(
        out + index, tl.where(is_on, tl.load(upstream + index, index < count), 0), index < count
    )


@as_op
def relu_back_in_triton(_stream, out, result, upstream):
    triton_relu_back[(out.size + 1023) // 1024,](out, result, upstream, out.size)


relu_in_triton.gradient(lambda upstream, out: relu_back_in_triton(out, upstream), needs="out")


class ByHandInTriton(torch.autograd.Function):
    """Triton takes tensors as they are, so this has no hand-over to pay for."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(out := torch.empty_like(x))
        triton_relu[(x.numel() + 1023) // 1024,](out, x, x.numel())
        return out

    @staticmethod
    def backward(ctx, upstream):
        (result,), out = ctx.saved_tensors, torch.empty_like(upstream := upstream.contiguous())
        triton_relu_back[(out.numel() + 1023) // 1024,](out, result, upstream, out.numel())
        return out


FUNCTIONS = {"interop": relu, "autograd.Function": ByHand.apply}
IN_TRITON = {"interop": relu_in_triton, "autograd.Function": ByHandInTriton.apply}


def resnet_steps():
    stock = torchvision.models.resnet18().cuda().to(memory_format=torch.channels_last)
    images = torch.rand(128, 3, 224, 224, device="cuda").to(memory_format=torch.channels_last)
    for name, function in FUNCTIONS.items():
        model = copy.deepcopy(stock)
        for module in model.modules():
            if isinstance(module, torch.nn.ReLU):
                module.forward = function
        yield name, lambda model=model: model(images).sum().backward()


def milliseconds(step, count=5):
    start = time.perf_counter()
    for _ in range(count):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / count * 1e3


def mebibytes(step):
    torch.cuda.reset_peak_memory_stats()
    milliseconds(step)
    return torch.cuda.max_memory_allocated() / 2**20


def calls(work, functions, x, rounds, target, settle=torch.cuda.synchronize):
    contenders = {
        name: per_call("function(x)", {"function": function, "x": x}, settle)
        for name, function in functions.items()
    }
    return row(work, *functions, interleave(contenders, rounds), target)


def measure(rounds):
    steps = dict(resnet_steps())
    for what, take, unit in (("time", milliseconds, "ms"), ("peak memory", mebibytes, "MiB")):
        contenders = {name: lambda step=step, take=take: take(step) for name, step in steps.items()}
        times = interleave(contenders, rounds)
        yield row(f"ResNet-18, channels last: {what}", *steps, times, 1.05, unit)

    x = torch.ones(256, 1024, device="cuda")
    for kernel, functions in (("CuPy", FUNCTIONS), ("Triton", IN_TRITON)):
        work = f"A call that requires grad, of a {kernel} kernel"
        yield calls(work, functions, x.clone().requires_grad_(), rounds, 1.5)
        both = {
            name: lambda x, each=each: torch.autograd.grad(each(x), x, x)
            for name, each in functions.items()
        }
        work = f"Forward and backward, of a {kernel} kernel"
        yield calls(work, both, x.clone().requires_grad_(), rounds, 1.5)
    mapped = {"interop": torch.vmap(relu), "one call": relu}
    yield calls("torch.vmap over 256 rows", mapped, x, rounds, None)
    mapped = {"interop": jax.jit(jax.vmap(relu)), "one call": jax.jit(relu)}
    yield calls("jax.vmap over 256 rows", mapped, interop.convert(x, "jax"), rounds, None)
