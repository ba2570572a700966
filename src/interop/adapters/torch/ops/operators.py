"""An op as a torch.library operator. There is one for each signature."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from interop import _native
from interop._arrays import geometry
from interop._ops import eager
from interop._ops.definition import Definition, Keywords, Output, Spec
from interop.adapters.torch import private
from interop.adapters.torch.ops import HOOKS, autocast, empty_in_order, empty_like, gradients
from interop.adapters.torch.ops.names import Keyword, Signature, name_of

OUTPUTS = "interop_outputs"
"""A keyword that describes the results. Inductor's cache on disk goes by a graph's calls and not by
what they return, so without it a changed `out` would get the code for the old one. It also numbers
the calls of an op that is not pure, since the compiler merges equal ones."""

_SCHEMA_TYPES = [
    (bool, "bool"),
    (int | torch.SymInt, "SymInt"),
    (float | torch.SymFloat, "float"),
    (str, "str"),
    (torch.dtype, "ScalarType"),
    (type(None), "int?"),
]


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


def outputs_of(op: Definition, tensors: Any, keywords: Keywords) -> tuple[list[Output], bool]:
    specs = [Spec(tuple(each.shape), _native.as_dtype(each.dtype)) for each in tensors]
    return op.outputs(specs, keywords, symbolic=True)


def order_of(op: Definition, first: Any) -> geometry.Order:
    return geometry.order_of(first.shape, first.stride()) if op.keeps_order else None


def _over_batch(op: Definition, written: Any, call: Any, restored: Any, /) -> Callable[..., Any]:
    """Serves as vmap's rule: every input gets the batch's axis in front."""

    def rule(info: Any, axes: Any, *tensors: Any, **keywords: Any) -> Any:
        size = info.batch_size
        if any(axes[at] is None for at in written):
            raise ValueError(
                f"under vmap, op {op.name} cannot write to an input that is not mapped"
            )
        batched = [
            each.expand(size, *each.shape) if axis is None else each.movedim(axis, 0)
            for each, axis in zip(tensors, axes, strict=True)
        ]
        specs = [Spec(tuple(each.shape[1:]), _native.as_dtype(each.dtype)) for each in batched]
        rows = op.outputs(specs, restored(keywords), symbolic=True)[0]
        whole = outputs_of(op, batched, restored(keywords))[0]
        if whole != [((size, *shape), dtype) for shape, dtype in rows]:
            raise ValueError(
                f"op {op.name} is batched, so its `out` must keep a leading axis. "
                f"It gave {rows} for one row, and {whole} for {size}"
            )
        result = call(*batched, **keywords)
        return result, None if result is None else 0

    return rule


def _register(op: Definition, signature: Signature) -> Any:
    inputs, outputs, written, kinds = signature
    # Without one, the compiler would drop the call.
    effect = None if written or outputs else private.ordered_effect.get()
    parameters = [
        f"Tensor(a{at}!) input{at}" if at in written else f"Tensor input{at}"
        for at in range(inputs)
    ]
    parameters += ["*", *(f"{kind} {key}" for key, kind, _ in kinds), f'str {OUTPUTS}=""']
    results = "Tensor" if outputs == 1 else f"({', '.join(['Tensor'] * outputs)})"

    def restored(keywords: Keywords) -> Keywords:
        return {key: tuple(keywords[key]) if as_one else keywords[key] for key, _, as_one in kinds}

    def result(tensors: Sequence[Any]) -> Any:
        return tensors[0] if outputs == 1 else tuple(tensors) or None

    def real(*tensors: Any, **keywords: Any) -> Any:
        tensors = tuple(each.detach() if each.requires_grad else each for each in tensors)
        exclude, counting = private.counting_writes.get() or (None, None)
        # A dispatch mode stops torch's count of the writes to each tensor.
        with exclude(counting, False) if exclude else contextlib.nullcontext():
            made = eager.run(op, HOOKS, tensors, restored(keywords), bare=True, written=written)
        return result(gradients.as_tuple(made))

    def fake(*tensors: Any, **keywords: Any) -> Any:
        pairs = outputs_of(op, tensors, restored(keywords))[0]
        order, made = order_of(op, tensors[0]), []
        for shape, dtype in pairs:
            if geometry.applied_to(order, shape):
                made.append(empty_in_order(tensors[0], shape, dtype, order))
            else:
                made.append(empty_like(tensors[0], shape, dtype))
        return result(made)

    def save(ctx: Any, inputs: Any, keyword_only_inputs: Any, output: Any) -> None:
        gradients.save(ctx, op, inputs, restored(keyword_only_inputs), output)

    name = name_of(op, signature)
    operator = torch.library.custom_op(
        f"interop::{name}",
        real,
        mutates_args=[f"input{at}" for at in written],
        schema=f"({', '.join(parameters)}) -> {results}",
        # A checkpoint then gives the repeated call the same state of torch's generator.
        tags=[torch.Tag.nondeterministic_seeded] if outputs and not written and not op.pure else [],
    )
    operator.register_fake(fake)
    if outputs and not written:
        operator.register_autograd(gradients.backward, setup_context=save)
    if effect is not None:
        operator.register_effect(effect)
    overload = getattr(torch.ops.interop, name).default
    if op.batched:
        operator.register_vmap(_over_batch(op, written, overload, restored))
    autocast.intercept_policies(op, operator)
    return overload


def registered(op: Definition) -> dict[Signature, Any]:
    """Lists an op's operators, in the order in which they were made."""
    return op.per_library.setdefault("torch", {})


def with_signature(op: Definition, signature: Signature) -> Any:
    known = registered(op)
    if signature not in known:
        known[signature] = _register(op, signature)
    return known[signature]


def _can_write(tensor: Any) -> bool:
    steps = zip(tensor.stride(), tensor.shape, strict=True)
    return not tensor.requires_grad and not any(step == 0 and n > 1 for step, n in steps)


def operator_for(op: Definition, inputs: Sequence[Any], keywords: Keywords) -> Any:
    if not inputs or not all(isinstance(each, torch.Tensor) for each in inputs):
        raise TypeError(f"as a torch operator, op {op.name} takes only tensors by position")
    outputs = len(outputs_of(op, inputs, keywords)[0])
    kinds = tuple(
        Keyword(key, _schema_type(op, key, value), isinstance(value, tuple))
        for key, value in sorted(keywords.items())
    )
    written = tuple(op.written(outputs, len(inputs), keywords, lambda at: _can_write(inputs[at])))
    return with_signature(op, Signature(len(inputs), outputs, written, kinds))
