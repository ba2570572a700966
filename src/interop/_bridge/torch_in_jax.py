"""A torch function called with JAX's arrays.

Where JAX has the values, the function runs once, as it would in torch, and a derivative uses its
graph. Under jit, vmap and a second derivative, it becomes a step of JAX's program.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import torch

from interop._bridge import calls, passes, staged, trees, values
from interop._bridge.programs import picked
from interop.adapters.jax.ops import linear
from interop.adapters.jax.ops.gradients import is_inexact, with_zero_tangents
from interop.adapters.torch.dtypes import own_dtype

_MOST_PLANS = 64


def _is_in_jax(array: Any) -> bool:
    return isinstance(array, jax.Array)


def _is_foreign(array: Any) -> bool:
    return not isinstance(array, torch.Tensor)


def _device_of(arrays: Sequence[Any]) -> Any:
    """Gives the device of the first array that is committed to one, as JAX's own functions do."""
    for array in arrays:
        if (count := len(array.sharding.device_set)) > 1:
            raise linear.refusal_of_shards(count)
    return next((each.device for each in arrays if each.committed), None)


def _sample(value: values.Value | None) -> Any:
    """A tensor of the first row of each vmap."""
    if value is None:
        return None
    (tensor,) = calls.copies([value.array], "torch")
    for axis in reversed(value.axes):
        if not tensor.shape[axis]:
            return None
        tensor = tensor.select(axis, 0)
    return tensor


def _pairs(example: Any, given: Any) -> Iterator[tuple[Any, Any]]:
    """Each array of the example, and the array in its place in a call."""
    examples, tree = jax.tree.flatten(example, lambda each: each is None)
    for sample, real in zip(examples, tree.flatten_up_to(given), strict=True):
        if sample is not None:
            yield from zip(trees.Split(sample).arrays, trees.Split(real).arrays, strict=True)


def _examples(example: Any, args: Any, keywords: Any) -> dict[int, Any]:
    """Gives the example's tensors, by the ids of the arrays that they stand for."""
    if isinstance(example, dict):
        given: Any = {name: keywords.get(name) for name in example}
    else:
        given = tuple(args[: len(example)])
    try:
        pairs = [*_pairs(example, given)]
    except ValueError as error:
        raise ValueError(f"example is not nested as the arguments are: {error}") from None
    for sample, real in pairs:
        if tuple(sample.shape) != real.shape:
            raise ValueError(
                f"example has an array of shape {tuple(sample.shape)} for one of {real.shape}"
            )
    return {id(real): calls.copies([sample], "torch")[0].detach() for sample, real in pairs}


def _with_graph(graph: list[Any], name: str) -> Callable[..., list[Any]]:
    """What linear.push() needs. JAX may pull back any number of times, and under any transform."""

    def pull_back(_kept: Any, cotangents: Any, used: Sequence[bool]) -> list[Any]:
        if not graph:
            raise RuntimeError(f"the graph of {name} is gone. Keep the function that jax.vjp gave")
        results, inputs = graph

        def gradients(*upstream: Any) -> list[Any]:
            ends, goes_on = picked(results, used), any(each.requires_grad for each in upstream)
            try:
                return passes.pulled_back(
                    ends, inputs, upstream, retain_graph=True, create_graph=goes_on
                )
            except RuntimeError as error:
                if goes_on or "donated buffers" not in str(error):  # torch.compile's
                    raise
            return passes.pulled_back(ends, inputs, upstream)

        upstream = [*map(jax.numpy.asarray, picked(cotangents, used))]
        return Crossing(gradients, f"the gradient of {name}").call(upstream, {})

    return pull_back


class _Alias(torch.autograd.Function):
    """The same memory as a computed tensor, which a function may change in place."""

    @staticmethod
    def forward(_ctx: Any, leaf: Any) -> Any:
        return leaf.detach()

    @staticmethod
    def backward(_ctx: Any, upstream: Any) -> Any:
        return upstream


class Crossing:
    def __init__(self, function: Callable[..., Any], name: str, example: Any = ()) -> None:
        self._function, self._name, self._example = function, name, example
        self._plans: dict[Any, tuple[passes.Forward, Callable[..., list[Any]]]] = {}

    def _run(self, outline: trees.Outline, arrays: Any, known: list[Any]) -> tuple[Any, list[Any]]:
        """The function gets copies, which it may change or keep."""
        device = _device_of(known)
        is_moving = [isinstance(x, jax.core.Tracer) and is_inexact(x) for x in arrays]
        with contextlib.ExitStack() as modes:
            if any(is_moving):
                modes.enter_context(torch.inference_mode(False))
                modes.enter_context(torch.enable_grad())
            tensors = calls.copies(known, "torch", device)
            inputs = [each.requires_grad_() for each in picked(tensors, is_moving)]
            tensors = [_Alias.apply(x) if x.requires_grad else x for x in tensors]
            outline, made = passes.call(self._function, outline, tensors)
        narrow = [
            passes.narrowed(x.detach(), passes.dtype_in_jax(x.dtype), self._name) for x in made
        ]
        results = calls.copies(narrow, "jax", device)
        floating = [*map(is_inexact, results)]
        if not (inputs and any(floating)):
            return outline, results
        # JAX's caches may keep `pull_back`, so the graph ends with an array that only vjp keeps.
        graph, anchor = [picked(made, floating), inputs], jax.numpy.zeros(1)
        weakref.finalize(anchor, graph.clear)
        pull_back = _with_graph(graph, self._name)

        def with_tangents(_: Any, tangents: Any) -> Any:
            pushed = linear.push(pull_back, [anchor], tangents, picked(results, floating))
            return results, with_zero_tangents(results, pushed)

        differentiable = jax.custom_jvp(lambda *_: results)
        differentiable.defjvp(with_tangents)
        return outline, differentiable(*picked(arrays, is_moving))

    def _plan(self, arguments: trees.Split, arrays: Any, call: Any) -> Any:
        examples, samples = _examples(self._example, *call), []
        for given, array in zip(arguments.arrays, arrays, strict=True):
            sample = _sample(values.under(array))
            if sample is None and id(given) in examples:
                sample = examples[id(given)].to(own_dtype(array.dtype))
            samples.append(sample)
        forward = passes.Forward(self._function, self._name, arguments.outline, arrays, samples)
        return forward, staged.compiled(forward)

    def _stage(self, arguments: trees.Split, arrays: Any, call: Any) -> tuple[Any, list[Any]]:
        types = tuple((each.shape, each.dtype) for each in arrays)
        key = arguments.outline, types, jax.config.jax_enable_x64, passes.autocast_now()
        # A plan would keep a tensor alive.
        is_kept = not any(map(trees.is_array, trees.constants(arguments.outline)))
        try:
            plan = self._plans.pop(key, None)
        except TypeError:  # a container that has no hash for its form
            plan, is_kept = None, False
        if not plan or not plan[0].side_effects.still_hold:
            plan = self._plan(arguments, arrays, call)
        if is_kept:
            self._plans[key] = plan
        if len(self._plans) > _MOST_PLANS:
            self._plans.pop(next(iter(self._plans)), None)
        results = plan[1](*arrays)
        # Outside jit, the caller may go on to change what the function uses.
        jax.block_until_ready([each.array for each in map(values.under, results) if each])
        return plan[0].result, results

    def call(self, args: Any, keywords: Any) -> Any:
        arguments = trees.Split((args, keywords), _is_foreign, _is_in_jax)
        if not any(map(_is_in_jax, arguments.arrays)):
            return NotImplemented
        with jax.ensure_compile_time_eval():
            arrays = [x if _is_in_jax(x) else calls.copies([x], "jax")[0] for x in arguments.arrays]
        found = [*map(values.under, arrays)]
        known = [each.array for each in found if each and not each.axes]
        derivatives = {id(one) for each in found if each for one in each.derivatives}
        if len(known) == len(arrays) and len(derivatives) < 2 and not values.is_staging():
            outline, results = self._run(arguments.outline, arrays, known)
        else:
            outline, results = self._stage(arguments, arrays, (args, keywords))
        return calls.finish(arguments, outline, results)
