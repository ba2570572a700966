"""A JAX function called with tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch

from interop import _native
from interop.adapters.bridges import running, trees
from interop.adapters.bridges.plans import Plans
from interop.adapters.bridges.programs import Program, picked, replaced
from interop.adapters.jax import dtypes
from interop.adapters.torch import private, tangents


def _save(ctx: Any, program: Program, arrays: Sequence[Any], residuals: Sequence[Any]) -> None:
    """Residuals that are JAX's arrays ride on an empty tensor, so that torch frees them with it."""
    ctx.set_materialize_grads(False)
    ctx.program = program
    ctx.others = [None if isinstance(each, torch.Tensor) else each for each in arrays]
    if residuals and not isinstance(residuals[0], torch.Tensor):
        carrier = torch.empty(0)
        carrier.residuals = residuals
        residuals = [carrier]
        ctx.has_carrier = True
    ctx.save_for_backward(*(each for each in arrays if isinstance(each, torch.Tensor)), *residuals)


@torch.compiler.disable
def _backward(ctx: Any, upstream: Sequence[Any], has_residuals: bool) -> tuple[Any, ...]:
    program, saved = ctx.program, ctx.saved_tensors
    wanted, is_tensor = ctx.needs_input_grad[1:], [each is None for each in ctx.others]
    pairs = zip(upstream, program.differentiable, strict=True)
    used = tuple(each is not None and is_differentiable for each, is_differentiable in pairs)
    if not any(used):
        return (None,) * (1 + len(wanted))
    arrays, upstream = replaced(ctx.others, is_tensor, saved), picked(upstream, used)
    residuals: Any = saved[sum(is_tensor) :]
    if hasattr(ctx, "has_carrier"):  # a hook, as in checkpointing, gives back another tensor
        residuals = getattr(residuals[0], "residuals", None)
    is_transformed = torch.is_grad_enabled() or private.are_transforms_on()
    gradients: Sequence[Any]
    if has_residuals and residuals is not None and not is_transformed:
        gradients = running.run(program.backward(wanted, used), [*residuals, *upstream])
    else:
        gradients = _apply(program.gradients(wanted, used), [*arrays, *upstream])
    return None, *replaced([None] * len(wanted), wanted, gradients)


class _Differentiable(torch.autograd.Function):
    """It keeps what JAX's backward pass needs of the forward pass."""

    @staticmethod
    def forward(ctx: Any, program: Program, *arrays: Any) -> Any:
        count = len(program.results)
        made = running.run_forward(program.halves(ctx.needs_input_grad[1:]), arrays, count)
        _save(ctx, program, arrays, made[count:])
        return tuple(made[:count])

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        return _backward(ctx, upstream, has_residuals=True)


class _Transformable(torch.autograd.Function):
    """The form that torch.func needs. Its backward pass repeats the forward one."""

    @staticmethod
    def forward(program: Program, *arrays: Any) -> Any:
        return tuple(running.run(program, arrays))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, _output: Any) -> None:
        _save(ctx, inputs[0], inputs[1:], ())

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        return _backward(ctx, upstream, has_residuals=False)

    @staticmethod
    def vmap(info: Any, axes: Any, program: Program, *arrays: Any) -> Any:
        results = _apply(program.over_batch(int(info.batch_size), tuple(axes[1:])), arrays)
        return tuple(results), (0,) * len(results)


def _apply(program: Program, arrays: Sequence[Any]) -> Sequence[Any]:
    tensors = [each for each in arrays if isinstance(each, torch.Tensor)]
    _refuse_tangents(tensors)
    if private.are_transforms_on():
        return _Transformable.apply(program, *arrays)
    is_tracked = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    if is_tracked and any(program.differentiable):
        return _Differentiable.apply(program, *arrays)
    return running.run(program, arrays)


def _refuse_tangents(tensors: Sequence[Any]) -> None:
    unpack = torch.autograd.forward_ad.unpack_dual
    if tangents.may_exist() and any(unpack(each).tangent is not None for each in tensors):
        raise NotImplementedError(
            "a JAX function has no forward mode inside torch. Use torch.func.vjp or jacrev"
        )


def _type_of(array: Any) -> tuple[Any, Any]:
    """JAX needs each length, so torch compiles again for another."""
    if isinstance(array, jax.Array):
        return array.shape, array.dtype
    return tuple(map(int, array.shape)), dtypes.narrowed(_native.as_dtype(array.dtype))


class Crossing:
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function, self._name, self._plans = function, name, Plans(name)

    def _plan(self, outline: trees.Outline, types: Any) -> tuple[Program, trees.Outline]:
        outlines = []

        def flat(*arrays: Any) -> list[Any]:
            args, keywords = trees.join(outline, arrays)
            result, results = trees.split(self._function(*args, **keywords))
            outlines.append(result)
            return results

        return Program(flat, [jax.ShapeDtypeStruct(*each) for each in types]), outlines[0]

    def call(self, args: Any, keywords: Any) -> Any:
        outline, arrays = trees.split((args, keywords))
        if not any(isinstance(each, torch.Tensor) for each in arrays):
            return NotImplemented
        if torch.compiler.is_exporting() or private.is_tracing():
            raise NotImplementedError(
                f"torch.export and torch.jit.trace cannot store {self._name}, a JAX function"
            )
        types = tuple(map(_type_of, arrays))
        program, result = self._plans.get(outline, types, lambda: self._plan(outline, types))
        return trees.join(result, _apply(program, arrays))
