"""A torch function called with JAX's arrays. It runs in a callback, on XLA's stream."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from interop._calling.definition import Definition, Options
from interop._convert.public import convert
from interop.adapters.bridges import passes, trees
from interop.adapters.bridges.passes import Forward, Pass
from interop.adapters.bridges.plans import Plans
from interop.adapters.bridges.programs import Mask, picked
from interop.adapters.jax import private

private.op_parts.get()
from interop.adapters.jax import linear, op, varying  # noqa: E402
from interop.adapters.jax.gradients import is_inexact, with_zero_tangents  # noqa: E402


class _Step(NamedTuple):
    """The forward pass, or the gradients of another step."""

    forward: Forward
    results: list[Any]
    gradients: Pass | None = None
    wanted: Mask | None = None
    """torch may choose other kernels, which draw other numbers, for inputs that require grad."""

    def body(self, _stream: Any, *buffers: Any) -> None:
        count = len(self.results)
        tensors = [each.to_torch() for each in buffers[count:]]
        with passes.turn(), contextlib.ExitStack() as stack:
            tensors = self.forward.own(tensors)
            if self.gradients:
                stack.enter_context(self.forward.leaving_no_trace(tensors[0].device))
            elif self.wanted:
                tensors = passes.tracked(tensors, self.wanted)
            results = (self.gradients or self.forward.first)(tensors)
            for output, result in zip(buffers[:count], results, strict=True):
                output.to_torch().copy_(result.detach())


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, jax.custom_derivatives.SymbolicZero)


def _push(step: _Step, primals: Any, tangents: Any) -> Any:
    wanted = tuple(
        is_inexact(x) and not _is_zero(t) for x, t in zip(primals, tangents, strict=True)
    )
    results = _apply(step._replace(wanted=wanted), primals)
    function, kept, own = step.gradients, [*primals], results
    if not function:
        function, kept, own = step.forward.again, [*primals, results[-1]], results[:-1]
    inputs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in picked(primals, wanted)]
    among_kept, floating = (*wanted, False)[: len(kept)], [*map(is_inexact, own)]

    def pull_back(kept: Any, cotangents: Any, used: Sequence[bool]) -> list[Any]:
        marks = iter(used)
        among_own = tuple(each and next(marks) for each in floating)
        gradients = passes.gradients_of(function, among_kept, among_own)
        return _apply(_Step(step.forward, inputs, gradients), [*kept, *picked(cotangents, used)])

    pushed = linear.push(pull_back, kept, picked(tangents, wanted), picked(own, floating))
    return results, with_zero_tangents(results, pushed)


def _apply(step: _Step, arrays: Sequence[Any]) -> list[Any]:
    is_pure = bool(step.gradients) or step.forward.habits.is_pure
    definition = Definition(step.body, Options(None, pure=is_pure, name=step.forward.name))
    definition.name = step.forward.name
    arrays = varying.alike(arrays)
    differentiable = jax.custom_jvp(op.as_callback(definition, {}, step.results, arrays))
    differentiable.defjvp(functools.partial(_push, step), symbolic_zeros=True)
    return differentiable(*arrays)


class _Plan(NamedTuple):
    forward: Forward
    compiled: Callable[..., list[Any]]
    """It takes first whether the function is pure, which a later run may show that it is not."""


class Crossing:
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function, self._name, self._plans = function, name, Plans(name)

    def _plan(self, outline: trees.Outline, arrays: Any) -> _Plan:
        forward = Forward(self._function, self._name, outline, arrays)
        step = _Step(forward, [*forward.results, forward.record])
        end = None if forward.has_constants else -1  # with the record, XLA cannot drop the call
        compiled = jax.jit(lambda _, *arrays: _apply(step, arrays)[:end], static_argnums=0)
        return _Plan(forward, compiled)

    def call(self, args: Any, keywords: Any) -> Any:
        outline, given = trees.split((args, keywords))
        is_own = [isinstance(each, jax.Array) for each in given]
        if not any(is_own):
            return NotImplemented
        arrays = given if all(is_own) else [convert(each, "jax") for each in given]
        types = tuple((each.shape, each.dtype) for each in arrays)
        make = functools.partial(self._plan, outline, arrays)
        plan = self._plans.get(outline, types, make, lambda old: old.forward.habits.still_hold)
        results = plan.compiled(plan.forward.habits.is_pure, *arrays)
        if not all(is_own) or plan.forward.has_constants:  # a run that contradicts those raises
            op.await_unless_traced(results)
        return trees.join(plan.forward.result, results)
