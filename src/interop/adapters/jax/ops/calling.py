"""An op called with JAX's arrays. XLA allocates the results, and calls the body on its stream."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from interop import _native
from interop._arrays import dlpack
from interop._ops import eager
from interop._ops.definition import Definition, Keywords, Output, Spec
from interop.adapters.jax import dtypes, private
from interop.adapters.jax.ops import impure, linear, varying
from interop.adapters.jax.ops.gradients import Derivative

_MOST_COMPILED = 64


@functools.cache
def _stream(handle: int, device: int) -> _native.Stream:
    """Makes a Stream of one of XLA's, which last as long as its client."""
    return _native.tie_stream(handle, jax.local_devices(backend="gpu")[0].client, device)


def _callback(op: Definition, keywords: Keywords, context: Any, outputs: Any, *inputs: Any) -> None:
    kind, device = inputs[0].__dlpack_device__()
    arguments = [
        (None, _native.address_in(each.__dlpack__()), each.shape, None, each.dtype, each.writeable)
        for each in (*outputs, *inputs)
    ]
    stream = _stream(context.stream, device) if kind == dlpack.DEVICE else None
    eager.call_body(op, op.body_for(len(outputs), keywords), stream, arguments, keywords)


def as_callback(op: Definition, keywords: Keywords, like: Any, inputs: Any) -> Callable[..., Any]:
    """Makes the op a callback, for inputs such as these, which vary alike.

    Its results are as `like`, with no gradient.
    """
    for each in like:
        dtypes.require_unnarrowed(each.dtype)
    for each in (*inputs, *like):
        dtypes.require_whole_bytes(each.dtype)
    axes = varying.axes_of(inputs)
    run = buffer_callback(
        functools.partial(_callback, op, keywords),
        like,
        has_side_effect=not (like and op.pure),
        vmap_method="broadcast_all" if op.batched else "sequential",
    )
    return lambda *arrays: [varying.along(axes, each) for each in run(*arrays)]


def _traced(op: Definition, keywords: Keywords, effect: Any, *inputs: Any) -> Any:
    specs = [Spec(each.shape, each.dtype) for each in inputs]
    outputs: list[Output]
    outputs, is_single = op.outputs(specs, keywords, symbolic=True)
    op.written(len(outputs), len(inputs), keywords, lambda _: False)
    inputs = varying.alike(inputs)
    like = [jax.ShapeDtypeStruct(*output) for output in outputs]
    run = as_callback(op, keywords, like, inputs)
    if not outputs:
        linear.apply(run, None, jax.lax.stop_gradient(inputs), like, impure.IMPURE)
        return None
    derivative = Derivative(op, keywords, like, inputs)

    def transposable(*arrays: Any) -> Any:
        return linear.apply(run, derivative.transpose, arrays, like, effect)

    def with_tangents(primals: Any, tangents: Any) -> Any:
        results = differentiable(*primals)
        return results, derivative.push(results, primals, tangents)

    differentiable = jax.custom_jvp(transposable)
    differentiable.defjvp(with_tangents)
    results = differentiable(*inputs)
    return results[0] if is_single else tuple(results)


def _compiled(op: Definition, keywords: Keywords) -> Callable[..., Any]:
    """Keywords are constants to JAX, so each set of values is compiled once."""
    # A lone call has none to be merged with, and JAX is slow to start a program that has an effect.
    effect = None if op.pure or private.is_outside_transforms() else impure.IMPURE
    function = functools.partial(_traced, op, keywords, effect)
    key = effect, *((name, repr(value), value) for name, value in sorted(keywords.items()))
    cache = op.per_library.setdefault("jax", {})
    try:
        compiled = cache.pop(key, None) or jax.jit(function)
    except TypeError:  # a keyword that cannot be hashed
        return function
    cache[key] = compiled
    if len(cache) > _MOST_COMPILED:
        cache.pop(next(iter(cache)), None)
    return compiled


def _as_jax(op: Definition, place: int, array: Any) -> Any:
    """Makes an op's input fit for JAX.

    JAX moves host arrays to the device by itself, as for its own functions.
    """
    if isinstance(array, jax.Array | np.generic):
        return array
    buffer = eager.wrap_input(op, place, array)
    return buffer.to_jax(copy=None) if buffer.is_device_accessible else buffer.to_numpy()


def await_unless_traced(results: Any) -> None:
    """Waits for the results of a call with another library's array, which the caller may then
    change at once.
    """
    if not any(isinstance(each, jax.core.Tracer) for each in jax.tree.leaves(results)):
        jax.block_until_ready(results)


def call(op: Definition, inputs: Sequence[Any], keywords: Keywords) -> Any:
    for name, value in keywords.items():
        if any(isinstance(each, jax.core.Tracer) for each in jax.tree.leaves(value)):
            raise TypeError(
                f"the keyword {name} of op {op.name} is being traced, and so has no value. "
                "Pass it by position, or make it static"
            )
    arrays = [_as_jax(op, place, array) for place, array in enumerate(inputs)]
    result = _compiled(op, keywords)(*arrays)
    if not all(isinstance(each, jax.Array) for each in inputs):
        await_unless_traced(result)
        if result is None:
            jax.effects_barrier()
    return result
