"""A primitive that runs a function which JAX cannot look into, and whose transpose we give.

An op's derivative is one. Reverse mode transposes it, and so runs just the op's rule. Forward mode
evaluates it, by differentiating that rule; jax.custom_vjp would refuse forward mode. The op's own
call is another, for jax.linear_transpose.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from interop.adapters.jax.ops import impure, varying

Transpose = Callable[[Sequence[bool], Sequence[Any], Sequence[Any], Sequence[bool]], list[Any]]
"""For (which arrays are unknown, the arrays with zeros for those, the results' cotangents, which of
those are not just zeros): the cotangents of the unknown ones."""
PullBack = Callable[[Sequence[Any], Sequence[Any], Sequence[bool]], list[Any]]
"""For (the kept arrays, the results' cotangents, which are not just zeros): one cotangent for each
tangent."""

_linear: Any = Primitive("interop_linear")
_linear.multiple_results = True


def apply(
    run: Callable[..., Any], transpose: Any, arrays: Any, like: Any, effect: Any = None
) -> list[Any]:
    """Calls `run(*arrays)`, whose results are such as `like`.

    `transpose` is a Transpose, or None if nothing will ask for one. `effect` is None, or one of
    those in impure.py.
    """
    results = tuple(jax.core.ShapedArray(each.shape, each.dtype) for each in like)
    if not (effect or results):
        return []
    return _linear.bind(*arrays, run=run, transpose=transpose, results=results, effect=effect)


def push(pull_back: PullBack, kept: Sequence[Any], tangents: Sequence[Any], like: Any) -> list[Any]:
    """The tangents of results such as `like`, given those of the inputs."""
    count, types = len(kept), [(each.shape, each.dtype) for each in like]

    def run(*arrays: Any) -> Any:
        zeros = [varying.along(varying.axes_of(arrays), jnp.zeros(*each)) for each in types]
        used = [True] * len(zeros)
        _, transposed = jax.vjp(lambda given: pull_back(arrays[:count], given, used), zeros)
        return transposed(list(arrays[count:]))[0]

    def transpose(unknown: Sequence[bool], arrays: Any, cotangents: Any, used: Any) -> list[Any]:
        pairs = zip(pull_back(arrays[:count], cotangents, used), unknown[count:], strict=True)
        return [each for each, is_wanted in pairs if is_wanted]

    return apply(run, transpose, [*kept, *tangents], like)


def _evaluate(*arrays: Any, run: Callable[..., Any], **_: Any) -> list[Any]:
    return run(*arrays)


def _result_types(first: Any, *_: Any, results: Any, effect: Any, **__: Any) -> Any:
    effects = frozenset([effect] if effect else [])
    return [varying.like(first, each) for each in results], effects


def refusal_of_shards(devices: int) -> Exception:
    return NotImplementedError(
        f"an op or a bridged torch function cannot take arrays that are sharded over {devices} "
        "devices. Call it inside jax.shard_map, which gives it one shard at a time"
    )


def _lower(context: Any, *arrays: Any, **parameters: Any) -> Any:
    """Lowers a call, but refuses sharded arrays.

    XLA would gather the shards on each device, and call the function there.
    """
    axes = context.module_context.axis_context
    if hasattr(axes, "manual_axes"):
        whole = [size for name, size in axes.mesh.shape.items() if name not in axes.manual_axes]
        devices = math.prod(whole)
    else:
        devices = getattr(axes, "num_devices", 1)
    if devices > 1:
        raise refusal_of_shards(devices)
    lower = functools.partial(mlir.lower_fun(_evaluate), **parameters)
    if parameters["effect"] is impure.ORDERED:
        return impure.lower_in_order(lower, context, *arrays)
    return lower(context, *arrays)


def _transpose(cotangents: Any, *arrays: Any, transpose: Transpose, **_: Any) -> list[Any]:
    unknown = [*map(ad.is_undefined_primal, arrays)]
    used = [not isinstance(each, ad.Zero) for each in cotangents]
    cotangents = [*map(ad.instantiate_zeros, cotangents)]
    axes = varying.axes_of(cotangents)
    filled = [
        varying.along(axes, jnp.zeros(each.aval.shape, each.aval.dtype)) if is_unknown else each
        for each, is_unknown in zip(arrays, unknown, strict=True)
    ]
    gradients = iter(transpose(unknown, filled, cotangents, used))
    return [next(gradients) if is_unknown else None for is_unknown in unknown]


def _differentiate(arrays: Any, tangents: Any, *, run: Callable[..., Any], **_: Any) -> Any:
    return jax.jvp(run, tuple(arrays), tuple(map(ad.instantiate_zeros, tangents)))


def _batch(
    arrays: Any, axes: Any, *, run: Any, transpose: Transpose, results: Any, effect: Any
) -> Any:
    pairs = list(zip(arrays, axes, strict=True))
    size = next(array.shape[axis] for array, axis in pairs if axis is not None)
    batched = [
        jnp.broadcast_to(array, (size, *array.shape))
        if axis is None
        else jnp.moveaxis(array, axis, 0)
        for array, axis in pairs
    ]

    def transpose_rows(unknown: Sequence[bool], arrays: Any, cotangents: Any, used: Any) -> Any:
        return jax.vmap(lambda *row: transpose(unknown, row[0], row[1], used))(arrays, cotangents)

    like = [jax.ShapeDtypeStruct((size, *each.shape), each.dtype) for each in results]
    return apply(jax.vmap(run), transpose_rows, batched, like, effect), [0] * len(results)


_linear.def_impl(_evaluate)
_linear.def_effectful_abstract_eval(_result_types)
mlir.register_lowering(_linear, _lower)
ad.primitive_transposes[_linear] = _transpose
ad.primitive_jvps[_linear] = _differentiate
batching.primitive_batchers[_linear] = _batch
