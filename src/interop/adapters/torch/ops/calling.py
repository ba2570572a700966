"""An op called with tensors: at once, or as a torch.library operator while torch is tracing."""

import itertools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import torch

from interop._ops import eager
from interop._ops.definition import Definition, Keywords
from interop.adapters.torch import private
from interop.adapters.torch.ops import (
    HOOKS,
    autocast,
    gradients,
    operators,
    tangents,
)

PLAIN = (torch.Tensor, torch.nn.Parameter)
_calls = itertools.count()


def _forward(op: Definition, inputs: Sequence[Any], keywords: Keywords) -> Any:
    is_traced = private.dispatch_modes() or private.are_transforms_on() or private.is_tracing()
    for each in inputs:
        if type(each) in PLAIN:
            is_traced = is_traced or each.is_meta or each.is_conj() or each.is_neg()
            is_traced = is_traced or private.is_in_old_vmap(each)
        elif isinstance(each, torch.Tensor):
            is_traced = True
        else:
            return eager.run(op, HOOKS, [*map(_resolved, inputs)], keywords)
    if not is_traced:
        return eager.run(op, HOOKS, inputs, keywords)
    operator = operators.operator_for(op, inputs, keywords)
    outputs, is_single = operators.outputs_of(op, inputs, keywords)
    described = " ".join(f"{dtype}{list(shape)}" for shape, dtype in outputs)
    if op.keeps_order:
        described += " in the input's order"
    if not op.pure and private.dispatch_modes() and not private.is_tracing():
        described += f", call {next(_calls)}"
    try:
        result = operator(*inputs, **keywords, **{operators.OUTPUTS: described})
    except (NotImplementedError, TypeError) as error:
        kinds = [type(each).__name__ for each in inputs if type(each) not in PLAIN]
        if not kinds or str(operator) not in str(error):
            raise
        raise type(error)(
            f"op {op.name} cannot take a {kinds[0]}, which has no rule for it. "
            "Pass a plain tensor of its values"
        ) from error
    return (result,) if isinstance(result, torch.Tensor) and not is_single else result


def _resolved(array: Any) -> Any:
    return array.resolve_conj().resolve_neg() if isinstance(array, torch.Tensor) else array


class _Differentiable(torch.autograd.Function):
    """An op as an autograd Function.

    Unlike the operator's own rule, this takes other libraries' arrays.
    """

    @staticmethod
    def forward(ctx: Any, op: Definition, keywords: Keywords, *inputs: Any) -> Any:
        result = _forward(op, inputs, keywords)
        gradients.save(ctx, op, inputs, keywords, result)
        return result

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        return None, None, *gradients.backward(ctx, *upstream)


class _Transformable(torch.autograd.Function):
    """The form that torch.func needs. It is slower: each call reads the signature of `forward`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(call: Any, *inputs: Any) -> Any:
        return _forward(call.op, inputs, call.keywords)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        gradients.save(ctx, inputs[0].op, inputs[1:], inputs[0].keywords, output)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        return None, *gradients.backward(ctx, *upstream)


class _WithHiddenTangents(_Transformable):
    """The same, for forward mode.

    Nothing differentiates the work of a `jvp`, so one that computed would lose terms. torch.compile
    refuses any function that has a `jvp`, so this one is apart.
    """

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        saved = gradients.save(ctx, inputs[0].op, inputs[1:], inputs[0].keywords, output)
        ctx.save_for_forward(*saved)  # vmap's rule expects it

    @staticmethod
    def jvp(ctx: Any, *_: Any) -> NoReturn:
        raise NotImplementedError(
            f"op {ctx.call[0].name} has forward mode only as the innermost transform, as in jvp or "
            "jacfwd. Use reverse mode around it: jacrev(jacrev(f)) for a Hessian"
        )


def _refuse_lost_gradient(op: Definition, inputs: Sequence[Any], keywords: Keywords) -> None:
    """Refuses to differentiate a call of an op with no outputs."""
    written = op.written(0, len(inputs), keywords, lambda at: not _requires_grad(inputs[at]))
    if any(gradients.is_inexact(inputs[at]) for at in written):
        raise NotImplementedError(
            f"op {op.name} is being differentiated, but no gradient can pass through what it "
            "writes. Give it an output and a gradient, or detach its inputs"
        )


def _in_forward_mode(op: Definition, inputs: Sequence[Any], keywords: Keywords) -> Any:
    primals, moved = tangents.unpacked(inputs)
    if any(isinstance(x, torch.Tensor) and private.is_transformed(x) for x in primals):
        result = _WithHiddenTangents.apply(SimpleNamespace(op=op, keywords=keywords), *primals)
    else:
        result = _in_reverse_mode(op, primals, keywords)
    if not moved:
        return result
    if result is None:
        _refuse_lost_gradient(op, primals, keywords)
        return None
    duals = tangents.pushed(op, primals, keywords, gradients.as_tuple(result), moved)
    return duals if type(result) is tuple else duals[0]


def _refuse_keywords_with_grad(op: Definition, keywords: Keywords) -> None:
    for name, value in keywords.items():
        for each in value if isinstance(value, tuple | list) else (value,):
            if isinstance(each, torch.Tensor) and each.requires_grad:
                raise TypeError(
                    f"the keyword {name} of op {op.name} requires grad, and would get none. "
                    "Pass it by position, or detach it"
                )


def _requires_grad(array: Any) -> bool:
    """The wrapper of vmap hides it."""
    if not isinstance(array, torch.Tensor):
        return False
    if array.requires_grad or not private.is_transformed(array):
        return array.requires_grad
    return _requires_grad(torch.func.debug_unwrap(array, recurse=False))


def _is_for_jit(inputs: Sequence[Any]) -> bool:
    return private.is_tracing() and all(isinstance(each, torch.Tensor) for each in inputs)


def _in_reverse_mode(op: Definition, inputs: Sequence[Any], keywords: Keywords) -> Any:
    if not (torch.is_grad_enabled() and any(map(_requires_grad, inputs))):
        return _forward(op, inputs, keywords)
    # torch.jit.trace can save the operator, which has a gradient of its own, but no function.
    if _is_for_jit(inputs):
        result = _forward(op, inputs, keywords)
    elif private.are_transforms_on():
        result = _Transformable.apply(SimpleNamespace(op=op, keywords=keywords), *inputs)
    else:
        result = _Differentiable.apply(op, keywords, *inputs)
    if result is None:
        _refuse_lost_gradient(op, inputs, keywords)
    return result


def _call(op: Definition, inputs: Sequence[Any], keywords: Keywords) -> Any:
    if keywords and torch.is_grad_enabled():
        _refuse_keywords_with_grad(op, keywords)
    if tangents.may_exist():
        return _in_forward_mode(op, inputs, keywords)
    return _in_reverse_mode(op, inputs, keywords)


def call(op: Definition, inputs: Sequence[Any], keywords: Keywords) -> Any:
    if op.autocast or autocast.REGISTERED in op.per_library:
        return autocast.call(_call, op, inputs, keywords)
    return _call(op, inputs, keywords)
