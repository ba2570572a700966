"""A JAX program as a step of torch's autograd and transforms."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import torch

from interop import _native
from interop._bridge import running
from interop._bridge.programs import picked, replaced
from interop.adapters.jax import dtypes
from interop.adapters.torch import private
from interop.adapters.torch.ops import tangents
from interop.adapters.torch.ops.gradients import is_inexact


@functools.lru_cache(1024)
def _type(shape: tuple[int, ...], dtype: Any, _has_x64: bool) -> Any:
    return jax.core.ShapedArray(shape, dtypes.narrowed(_native.as_dtype(dtype)))


def type_in_jax(array: Any) -> Any:
    """Gives an array's type as JAX sees it.

    JAX needs each length, so torch compiles again for another.
    """
    if isinstance(array, jax.Array):
        return jax.typeof(array)
    return _type(tuple(map(int, array.shape)), array.dtype, jax.config.jax_enable_x64)


def _save(ctx: Any, program: Any, arrays: Sequence[Any], residuals: Any = None) -> None:
    """Saves what the backward pass needs.

    `residuals` are tensors, or else they ride on an empty one, so that torch frees them with it. A
    hook that saves another in its place loses them, and the forward pass is repeated.
    """
    ctx.set_materialize_grads(False)
    ctx.program, ctx.has_carrier = program, False
    ctx.others = [None if isinstance(each, torch.Tensor) else each for each in arrays]
    ctx.has_residuals = residuals is not None
    if callable(residuals) or not all(isinstance(x, torch.Tensor) for x in residuals or ()):
        carrier = torch.empty(0, device="cpu")
        carrier.untyped_storage().residuals = residuals
        residuals, ctx.has_carrier = [carrier], True
    ctx.save_for_backward(*(x for x in arrays if isinstance(x, torch.Tensor)), *residuals or ())


def _from_residuals(ctx: Any, residuals: Any, used: Any, upstream: list[Any]) -> Sequence[Any]:
    program = ctx.program
    if not program.is_live:
        backward = program.backward(ctx.needs_input_grad[1:], used)
        return running.run(backward, [*residuals, *upstream])
    device = running.device_of(upstream)
    with running.x64_mode(program.has_x64):
        gradients = residuals(used, running.in_jax(upstream, device, may_share=False))
    return running.in_torch(gradients, device, may_share=False)


def _repeated(ctx: Any, arrays: list[Any], used: Any, upstream: list[Any]) -> Sequence[Any]:
    program, wanted = ctx.program, ctx.needs_input_grad[1:]
    if not program.is_live:
        return apply(program.gradients(wanted, used), [*arrays, *upstream])
    more = [ctx.summary, *upstream]
    with running.x64_mode(program.has_x64):
        types = [*map(type_in_jax, more)]
    return apply(program.gradients(wanted, used, types), [*arrays, *more])


@torch.compiler.disable
def _backward(ctx: Any, upstream: Sequence[Any]) -> tuple[Any, ...]:
    saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[1:]
    used = tuple(map(is_inexact, upstream))
    if not any(used):
        return (None,) * (1 + len(wanted))
    is_tensor, upstream = [each is None for each in ctx.others], picked(upstream, used)
    inputs = replaced(ctx.others, is_tensor, saved)
    residuals: Any = saved[sum(is_tensor) :] if ctx.has_residuals else None
    if ctx.has_carrier:
        residuals = getattr(residuals[0].untyped_storage(), "residuals", None)
    if residuals is None or torch.is_grad_enabled() or private.are_transforms_on():
        gradients = _repeated(ctx, inputs, used, upstream)
    else:
        gradients = _from_residuals(ctx, residuals, used, upstream)
    placed = [x.to(y.device) for x, y in zip(gradients, picked(inputs, wanted), strict=True)]
    return None, *replaced([None] * len(wanted), wanted, placed)


class _Keeping(torch.autograd.Function):
    """A forward pass that keeps what JAX's backward pass needs of it."""

    @staticmethod
    def forward(ctx: Any, program: Any, *arrays: Any) -> Any:
        wanted = ctx.needs_input_grad[1:]
        if program.is_live:
            device = running.device_of(arrays)
            with running.x64_mode(program.has_x64):
                inputs = running.in_jax(arrays, device, may_share=False)
                results, ctx.summary, residuals = program.linearize(inputs, wanted)
            results = running.in_torch(results, device, may_share=False)
        else:
            results, residuals = running.run_forward(program, wanted, arrays)
        _save(ctx, program, arrays, residuals)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        return _backward(ctx, upstream)


class _Repeating(torch.autograd.Function):
    """The form of the call that torch.func needs.

    Its backward pass repeats the forward one, so a live program also gives the summary of its
    results.
    """

    @staticmethod
    def forward(program: Any, *arrays: Any) -> Any:
        return tuple(running.run(_summarized(program), arrays))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _save(ctx, inputs[0], inputs[1:])
        if inputs[0].is_live:
            ctx.summary = output[-1]

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        return _backward(ctx, upstream[:-1] if ctx.program.is_live else upstream)

    @staticmethod
    def vmap(info: Any, axes: Any, program: Any, *arrays: Any) -> Any:
        batched = _summarized(program).over_batch(int(info.batch_size), tuple(axes[1:]))
        results = apply(batched, arrays)
        return tuple(results), (0,) * len(results)


def _summarized(program: Any) -> Any:
    return program.summarized() if program.is_live else program


def _refuse_tangents(tensors: Sequence[Any]) -> None:
    unpack = torch.autograd.forward_ad.unpack_dual
    if tangents.may_exist() and any(unpack(each).tangent is not None for each in tensors):
        raise NotImplementedError(
            "a JAX function has no forward mode inside torch. Use torch.func.vjp or jacrev"
        )


def _is_own(array: Any) -> bool:
    return isinstance(array, torch.Tensor | jax.Array) or type(array) in running.NUMBERS


def apply(program: Any, arrays: Sequence[Any]) -> Sequence[Any]:
    """Calls a Program or a Live, under torch's autograd."""
    tensors = [each for each in arrays if isinstance(each, torch.Tensor)]
    _refuse_tangents(tensors)
    is_transformed = private.are_transforms_on()
    if not is_transformed and not (
        torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    ):
        return running.run(program, arrays)
    if len(tensors) < len(arrays) and not all(map(_is_own, arrays)):
        # The caller may refill another library's array before the backward pass reads it.
        others, device = [not _is_own(each) for each in arrays], running.device_of(tensors)
        arrays = replaced(arrays, others, running.in_jax(picked(arrays, others), device, False))
    if is_transformed or (program.is_live and running.is_traced(arrays)):
        results = _Repeating.apply(program, *arrays)
        return results[:-1] if program.is_live else results
    return _Keeping.apply(program, *arrays)
