"""An op called with JAX's arrays. XLA allocates the results, and calls the body on its stream."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from interop import _native
from interop._ops import eager
from interop._ops.definition import Definition, Keywords, Output, Spec
from interop.adapters import jax as adapter
from interop.adapters import jax_tangent

_CUDA = 2
_MOST_COMPILED = 64


@functools.cache
def _stream(handle: int, device: int) -> _native.Stream:
    """XLA's streams last as long as its client."""
    return _native.tie_stream(handle, jax.local_devices(backend="gpu")[0].client, device)


def _callback(op: Definition, keywords: Keywords, context: Any, outputs: Any, *inputs: Any) -> None:
    kind, device = inputs[0].__dlpack_device__()
    arguments = [
        (None, _native.address_in(each.__dlpack__()), each.shape, None, each.dtype, each.writeable)
        for each in (*outputs, *inputs)
    ]
    stream = _stream(context.stream, device) if kind == _CUDA else None
    eager.call_body(op, op.body, stream, arguments, keywords)


def _is_inexact(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


def _pull_back(op: Definition, keywords: Keywords, varied: Sequence[bool]) -> Callable[..., Any]:
    """The rule, between the floating outputs and inputs. For complex numbers, it follows torch,
    whose gradients are the conjugates of JAX's."""

    def pull_back(inputs: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        given = iter(cotangents)
        upstream = [jnp.conj(next(given)) if varies else None for varies in varied]
        return [
            jnp.zeros_like(array) if gradient is None else _like(array, jnp.conj(gradient))
            for gradient, array in zip(
                op.gradients(upstream, inputs, keywords), inputs, strict=True
            )
            if _is_inexact(array)
        ]

    return pull_back


def _like(array: Any, gradient: Any) -> Any:
    return (gradient if jnp.iscomplexobj(array) else gradient.real).astype(array.dtype)


def _traced(op: Definition, keywords: Keywords, *inputs: Any) -> Any:
    specs = [Spec(each.shape, each.dtype) for each in inputs]
    outputs: list[Output]
    outputs, is_single = op.outputs(specs, keywords, symbolic=True)
    op.written(len(outputs), len(inputs), lambda _: False)
    for _, dtype in outputs:
        adapter.require_unnarrowed(dtype)
    run = buffer_callback(
        functools.partial(_callback, op, keywords),
        [jax.ShapeDtypeStruct(*output) for output in outputs],
        has_side_effect=not outputs,
        vmap_method="sequential",
    )
    if not outputs:
        run(*jax.lax.stop_gradient(inputs))
        return None
    differentiable = jax.custom_jvp(lambda *arrays: run(*arrays))

    def with_tangents(primals: Any, tangents: Any) -> Any:
        results = differentiable(*primals)
        varied = [_is_inexact(each) for each in results]
        if any(varied):
            op.require_rule()
        given = [each for each, array in zip(tangents, primals, strict=True) if _is_inexact(array)]
        like = list(filter(_is_inexact, results))
        pushed = iter(jax_tangent.push(_pull_back(op, keywords, varied), primals, given, like))
        return results, [
            next(pushed) if varies else np.zeros(each.shape, jax.dtypes.float0)
            for each, varies in zip(results, varied, strict=True)
        ]

    differentiable.defjvp(with_tangents)
    results = differentiable(*inputs)
    return results[0] if is_single else tuple(results)


def _compiled(op: Definition, keywords: Keywords) -> Callable[..., Any]:
    """Keywords are constants to JAX, so each set of values is compiled once."""
    function = functools.partial(_traced, op, keywords)
    key = tuple((name, repr(value), value) for name, value in sorted(keywords.items()))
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
    """JAX moves host arrays to the device by itself, as for its own functions."""
    if isinstance(array, jax.Array | np.generic):
        return array
    buffer = eager.wrap_input(op, place, array)
    return buffer.to_jax(copy=None) if buffer.is_device_accessible else buffer.to_numpy()


def call(op: Definition, inputs: Sequence[Any], keywords: Keywords) -> Any:
    arrays = [_as_jax(op, place, array) for place, array in enumerate(inputs)]
    result = _compiled(op, keywords)(*arrays)
    if not all(isinstance(each, jax.Array) for each in inputs):
        # The caller may change another library's array as soon as we return.
        if not any(map(adapter.is_traced, jax.tree.leaves(result))):
            jax.block_until_ready(result)
        if result is None:
            jax.effects_barrier()
    return result
