"""An op called with tensors: at once, or as a torch.library operator while torch is tracing."""

import collections
import re
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch.autograd import forward_ad

from interop import _native
from interop._ops import eager
from interop._ops.definition import Definition, Keywords, Output, Spec
from interop.adapters import torch as adapter

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_SCHEMA_TYPES = [
    (bool, "bool"),
    (int | torch.SymInt, "SymInt"),
    (float | torch.SymFloat, "float"),
    (str, "str"),
    (torch.dtype, "ScalarType"),
    (type(None), "int?"),
]
_names: collections.Counter[str] = collections.Counter()


def _schema_type(op: Definition, name: str, value: Any) -> str:
    if isinstance(value, tuple | list):
        kinds = {_schema_type(op, name, each) for each in value} or {"SymInt"}
        if kinds <= {"SymInt", "float"} or kinds in ({"bool"}, {"str"}):
            return f"{max(kinds)}[]"
    for cls, kind in _SCHEMA_TYPES:
        if isinstance(value, cls):
            return kind
    raise TypeError(
        f"torch cannot trace the keyword {name}={value!r} of op {op.name}. It takes None, numbers, "
        "strings, torch dtypes and flat sequences. Pass an array by position"
    )


def _outputs(op: Definition, tensors: Any, keywords: Keywords) -> tuple[list[Output], bool]:
    specs = [Spec(tuple(each.shape), _native.as_dtype(each.dtype)) for each in tensors]
    return op.outputs(specs, keywords, symbolic=True)


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if type(result) is tuple else () if result is None else (result,)


def _backward(op: Definition, inputs: Any, keywords: Keywords, upstream: Any) -> tuple[Any, ...]:
    upstream = [
        each if each.is_floating_point() or each.is_complex() else None for each in upstream
    ]
    gradients = op.gradients(upstream, inputs, keywords)
    pairs = zip(gradients, inputs, strict=True)
    return tuple(gradient if isinstance(array, torch.Tensor) else None for gradient, array in pairs)


def _register(op: Definition, inputs: int, outputs: int, written: Sequence[int], kinds: Any) -> Any:
    name = re.sub(r"\W", "_", f"op_{op.name}", flags=re.ASCII)
    _names[name] += 1
    name += f"_{_names[name]}" * (_names[name] > 1)
    parameters = [f"Tensor{f'(a{at}!)' * (at in written)} input{at}" for at in range(inputs)]
    parameters += ["*"] * bool(kinds) + [f"{kind} {key}" for key, kind, _ in kinds]
    results = "Tensor" if outputs == 1 else f"({', '.join(['Tensor'] * outputs)})"

    def restored(keywords: Keywords) -> Keywords:
        return keywords | {key: tuple(keywords[key]) for key, _, is_tuple in kinds if is_tuple}

    def result(tensors: Sequence[Any]) -> Any:
        return tensors[0] if outputs == 1 else tuple(tensors) or None

    def real(*tensors: Any, **keywords: Any) -> Any:
        tensors = tuple(each.detach() if each.requires_grad else each for each in tensors)
        made = eager.run(
            op, adapter.ADAPTER, tensors, restored(keywords), bare=True, written=written
        )
        return result(_as_tuple(made))

    def fake(*tensors: Any, **keywords: Any) -> Any:
        pairs = _outputs(op, tensors, restored(keywords))[0]
        return result([adapter.empty_like(tensors[0], *pair) for pair in pairs])

    def save(ctx: Any, inputs: Any, keyword_only_inputs: Any = None, **_: Any) -> None:
        ctx.save_for_backward(*inputs)
        ctx.keywords = restored(keyword_only_inputs or {})

    def backward(ctx: Any, *upstream: Any) -> Any:
        return _backward(op, ctx.saved_tensors, ctx.keywords, upstream)

    operator = torch.library.custom_op(
        f"interop::{name}",
        real,
        mutates_args=[f"input{at}" for at in written],
        schema=f"({', '.join(parameters)}) -> {results}",
    )
    operator.register_fake(fake)
    if outputs and not written:
        operator.register_autograd(backward, setup_context=save)
    elif not written:  # or the compiler would drop it
        operator.register_effect(torch._library.effects.EffectType.ORDERED)
    return getattr(torch.ops.interop, name).default


def _can_write(tensor: Any) -> bool:
    steps = zip(tensor.stride(), tensor.shape, strict=True)
    return not tensor.requires_grad and not any(step == 0 and n > 1 for step, n in steps)


def _written(op: Definition, inputs: Sequence[Any], outputs: int) -> tuple[int, ...]:
    return tuple(op.written(outputs, len(inputs), lambda at: _can_write(inputs[at])))


def operator_for(op: Definition, inputs: Sequence[Any], keywords: Keywords) -> Any:
    """One is registered for each number of tensors and set of keyword types."""
    if not inputs or not all(isinstance(each, torch.Tensor) for each in inputs):
        raise TypeError(f"as a torch operator, op {op.name} takes only tensors by position")
    outputs = len(_outputs(op, inputs, keywords)[0])
    kinds = tuple(
        (key, _schema_type(op, key, value), isinstance(value, tuple))
        for key, value in sorted(keywords.items())
    )
    signature = len(inputs), outputs, _written(op, inputs, outputs), kinds
    if signature not in op.per_library:
        op.per_library[signature] = _register(op, *signature)
    return op.per_library[signature]


def _forward(op: Definition, inputs: Sequence[Any], keywords: Keywords) -> Any:
    is_traced = (
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )
    for each in inputs:
        if type(each) in _PLAIN:
            is_traced = is_traced or each.is_meta or each.is_conj() or each.is_neg()
        elif isinstance(each, torch.Tensor):
            is_traced = True
        else:
            return eager.run(op, adapter.ADAPTER, [*map(_resolved, inputs)], keywords)
    if not is_traced:
        return eager.run(op, adapter.ADAPTER, inputs, keywords)
    result = operator_for(op, inputs, keywords)(*inputs, **keywords)
    is_listed = isinstance(result, torch.Tensor) and not _outputs(op, inputs, keywords)[1]
    return (result,) if is_listed else result


def _resolved(array: Any) -> Any:
    return array.resolve_conj().resolve_neg() if isinstance(array, torch.Tensor) else array


class _Differentiable(torch.autograd.Function):
    """Unlike the operator's own rule, this takes other libraries' arrays, and serves torch.func."""

    generate_vmap_rule = True

    @staticmethod
    def forward(call: Any, *inputs: Any) -> Any:
        return _forward(call.op, inputs, call.keywords)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:  # noqa: ARG004
        ctx.call, *arrays = inputs
        ctx.foreign = [None if isinstance(each, torch.Tensor) else each for each in arrays]
        ctx.save_for_backward(
            *(each if isinstance(each, torch.Tensor) else None for each in arrays)
        )

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        pairs = zip(ctx.saved_tensors, ctx.foreign, strict=True)
        inputs = [foreign if saved is None else saved for saved, foreign in pairs]
        return None, *_backward(ctx.call.op, inputs, ctx.call.keywords, upstream)


def call(op: Definition, inputs: Sequence[Any], keywords: Keywords) -> Any:
    needs_grad = forward_ad._current_level >= 0
    for each in inputs:
        needs_grad = needs_grad or getattr(each, "requires_grad", False)
    if not needs_grad or not torch.is_grad_enabled():
        return _forward(op, inputs, keywords)
    return _Differentiable.apply(SimpleNamespace(op=op, keywords=keywords), *inputs)
