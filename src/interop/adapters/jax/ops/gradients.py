"""An op's rule, as JAX's derivative and transpose of the op."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from interop._ops.definition import Definition, Keywords
from interop.adapters.jax.ops import linear, varying


def is_inexact(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


def with_zero_tangents(results: Sequence[Any], pushed: Sequence[Any]) -> list[Any]:
    """Gives a tangent for each result, where `pushed` has those of the floating ones."""
    given = iter(pushed)
    return [
        next(given) if is_inexact(each) else jax.custom_derivatives.zero_from_primal(each)
        for each in results
    ]


def _types(arrays: Sequence[Any]) -> list[Any]:
    return [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in arrays]


def _reaches_results(function: Callable[..., Any], arrays: Any, marked: Sequence[bool]) -> bool:
    """Whether the function's results depend on the values of the marked arrays."""
    program = jax.make_jaxpr(function)(arrays).jaxpr
    reached = {id(each) for each, mark in zip(program.invars, marked, strict=True) if mark}
    for step in program.eqns:
        if any(id(each) in reached for each in step.invars):
            reached.update(map(id, step.outvars))
    return any(id(each) in reached for each in program.outvars)


class Derivative:
    """The derivative of one call. It keeps the types of the call's arrays, and none of them."""

    def __init__(self, op: Definition, keywords: Keywords, outputs: Any, inputs: Any) -> None:
        self._op, self._keywords = op, keywords
        self._outputs, self._inputs = _types(outputs), _types(inputs)

    def _pull_back(self, arrays: Any, cotangents: Any, wanted: Sequence[bool]) -> list[Any]:
        """Calls the op's rule.

        For complex numbers the rule follows torch, whose gradients are JAX's conjugates.
        """
        given, axes = iter(cotangents), varying.axes_of(cotangents)
        upstream = [jnp.conj(next(given)) if is_inexact(each) else None for each in self._outputs]
        shapes = [each.shape for each in self._inputs]
        gradients = self._op.rule.gradients(upstream, arrays, shapes, self._keywords)

        def like(kind: Any, gradient: Any) -> Any:
            gradient = jnp.zeros(kind.shape, kind.dtype) if gradient is None else jnp.conj(gradient)
            gradient = gradient if jnp.iscomplexobj(kind) else gradient.real
            return varying.along(axes, gradient.astype(kind.dtype))

        triples = zip(self._inputs, gradients, wanted, strict=True)
        return [like(kind, gradient) for kind, gradient, is_wanted in triples if is_wanted]

    def push(self, results: Any, inputs: Any, tangents: Any) -> list[Any]:
        like, arrays = [*filter(is_inexact, results)], [*results, *inputs]
        count, wanted = len(arrays), [*map(is_inexact, inputs)]
        needed = self._op.rule.needed(len(results), len(inputs), self._keywords) if like else ()

        def pull_back(kept: Any, cotangents: Any, _used: Any) -> list[Any]:
            by_place = dict(zip(needed, kept, strict=True))
            return self._pull_back([*map(by_place.get, range(count))], cotangents, wanted)

        given = [each for each, is_wanted in zip(tangents, wanted, strict=True) if is_wanted]
        pushed = linear.push(pull_back, [arrays[at] for at in needed], given, like)
        return with_zero_tangents(results, pushed)

    def transpose(self, unknown: Sequence[bool], inputs: Any, cotangents: Any, _: Any) -> list[Any]:
        """Transposes the op.

        The op is linear in some inputs if their gradients depend on none of them.
        """
        arrays = [*(jnp.zeros(each.shape, each.dtype) for each in self._outputs), *inputs]
        floating = [
            ct for ct, kind in zip(cotangents, self._outputs, strict=True) if is_inexact(kind)
        ]

        def pull_back(arrays: Any) -> list[Any]:
            return self._pull_back(arrays, floating, unknown)

        if _reaches_results(pull_back, arrays, [*[True] * len(self._outputs), *unknown]):
            raise TypeError(
                f"cannot transpose op {self._op.name}: it is not linear, since its gradient uses "
                "its outputs or the inputs to transpose"
            )
        return pull_back(arrays)
