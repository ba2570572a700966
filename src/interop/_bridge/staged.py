"""A torch function as a step of a program of JAX's. It runs in a callback, on XLA's stream."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import torch

from interop._bridge import passes
from interop._bridge.passes import Forward, Pass
from interop._bridge.programs import Mask, picked
from interop._ops.definition import Definition, Options
from interop.adapters.jax import private

private.op_parts.get()
from interop.adapters.jax.ops import calling, impure, linear, varying  # noqa: E402
from interop.adapters.jax.ops.gradients import is_inexact, with_zero_tangents  # noqa: E402


@contextlib.contextmanager
def _beside(streams: set[Any]) -> Iterator[None]:
    """The program uses the function's own tensors on those streams."""
    pairs = [(torch.cuda.current_stream(theirs.device), theirs) for theirs in streams]
    for ours, theirs in pairs:
        ours.wait_stream(theirs)
    try:
        yield
    finally:
        for ours, theirs in pairs:
            theirs.wait_stream(ours)


class _Step(NamedTuple):
    """The forward pass, or the gradients of another step."""

    forward: Forward
    results: list[Any]
    gradients: Pass | None = None
    wanted: Mask | None = None
    """torch may choose other kernels, which draw other numbers, for inputs that require grad."""

    def body(self, callers_stream: Any, _stream: Any, *buffers: Any) -> None:
        count, forward = len(self.results), self.forward
        with passes.turn(), contextlib.ExitStack() as stack:
            inputs = buffers[count:] if self.gradients else buffers[count:-1]  # without the ticket
            tensors = [each.to_torch() for each in inputs]
            device = tensors[0].device
            if device.type == "cuda" and forward.side_effects.uses_others:
                streams = {torch.cuda.default_stream(device), callers_stream} - {None}
                stack.enter_context(_beside(streams))
            tensors = forward.own(tensors)
            if self.gradients:
                stack.enter_context(forward.repeating(device))
            elif self.wanted:
                tensors = passes.tracked(tensors, self.wanted)
            results = (self.gradients or forward.first)(tensors)
            for buffer, result in zip(buffers[:count], results, strict=True):
                output = buffer.to_torch()
                output.copy_(passes.narrowed(result.detach(), output.dtype, forward.name))


class _Callback(Definition):
    def body_for(self, *_: Any) -> Callable[..., Any]:
        """Makes the callback's body.

        XLA's stream is not yet the current one, and on a GPU this is the caller's thread.
        """
        stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
        return functools.partial(self._body, stream)


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, jax.custom_derivatives.SymbolicZero)


def _push(step: _Step, primals: Any, tangents: Any) -> Any:
    wanted = tuple(
        is_inexact(x) and not _is_zero(t) for x, t in zip(primals, tangents, strict=True)
    )
    results = _apply(step._replace(wanted=wanted), primals)
    function, kept, own = step.gradients, [*primals], results
    if not function:
        function, own = step.forward.again, results[:-1]
        kept += [results[-1], *jax.lax.stop_gradient([*filter(is_inexact, own)])]
    inputs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in picked(primals, wanted)]
    among_kept, floating = wanted + (False,) * (len(kept) - len(wanted)), [*map(is_inexact, own)]

    def pull_back(kept: Any, cotangents: Any, used: Sequence[bool]) -> list[Any]:
        marks = iter(used)
        among_own = tuple(each and next(marks) for each in floating)
        gradients = passes.gradients_of(function, among_kept, among_own)
        return _apply(_Step(step.forward, inputs, gradients), [*kept, *picked(cotangents, used)])

    pushed = linear.push(pull_back, kept, picked(tangents, wanted), picked(own, floating))
    return results, with_zero_tangents(results, pushed)


def _apply(step: _Step, arrays: Sequence[Any]) -> list[Any]:
    """Calls a pass as an op of JAX's.

    No forward pass is pure: after train(), one that was traced without dropout has it.
    """
    is_pure = bool(step.gradients)
    definition = _Callback(step.body, Options(None, pure=is_pure, name=step.forward.name))
    definition.name = step.forward.name
    arrays = varying.alike(arrays)
    callback = calling.as_callback(definition, {}, step.results, arrays)

    def run(*given: Any) -> list[Any]:
        if is_pure:
            return linear.apply(callback, None, given, step.results)
        effect = impure.ORDERED if step.forward.side_effects.has_state else impure.IMPURE
        with_ticket = varying.alike([*given, jax.numpy.zeros((), "uint8")])
        return linear.apply(callback, None, with_ticket, step.results, effect)

    differentiable = jax.custom_jvp(run)
    differentiable.defjvp(functools.partial(_push, step), symbolic_zeros=True)
    return differentiable(*arrays)


def compiled(forward: Forward) -> Callable[..., list[Any]]:
    """Gives the pass as a JAX function, from the inputs to the results."""
    step = _Step(forward, [*forward.results, forward.record])
    return jax.jit(lambda *arrays: _apply(step, arrays)[:-1])
