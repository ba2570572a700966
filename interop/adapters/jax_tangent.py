"""An op's derivative as a linear primitive, of which we are given only the transpose.

Reverse mode transposes it, and so runs just the op's rule. Forward mode evaluates it, by
differentiating that rule. jax.custom_vjp would refuse forward mode.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

PullBack = Callable[[Sequence[Any], Sequence[Any]], list[Any]]

_tangent: Any = Primitive("interop_tangent")
_tangent.multiple_results = True


def push(
    pull_back: PullBack, inputs: Sequence[Any], tangents: Sequence[Any], like: Sequence[Any]
) -> list[Any]:
    """The tangents of outputs such as `like`, given those of the inputs."""
    results = tuple(jax.core.ShapedArray(each.shape, each.dtype) for each in like)
    if not results:
        return []
    return _tangent.bind(
        *inputs, *tangents, pull_back=pull_back, count=len(inputs), results=results
    )


def _evaluate(*arrays: Any, pull_back: PullBack, count: int, results: Any) -> list[Any]:
    zeros = [jnp.zeros(each.shape, each.dtype) for each in results]
    _, transposed = jax.vjp(lambda cotangents: pull_back(arrays[:count], cotangents), zeros)
    return transposed(list(arrays[count:]))[0]


def _transpose(cotangents: Any, *arrays: Any, pull_back: PullBack, count: int, **_: Any) -> Any:
    gradients = pull_back(arrays[:count], [*map(ad.instantiate_zeros, cotangents)])
    pairs = zip(gradients, arrays[count:], strict=True)
    return [None] * count + [each if ad.is_undefined_primal(at) else None for each, at in pairs]


def _differentiate(arrays: Any, tangents: Any, **parameters: Any) -> Any:
    given = tuple(map(ad.instantiate_zeros, tangents))
    return jax.jvp(lambda *each: _evaluate(*each, **parameters), tuple(arrays), given)


def _batch(arrays: Any, axes: Any, *, pull_back: PullBack, count: int, results: Any) -> Any:
    pairs = list(zip(arrays, axes, strict=True))
    size = next(array.shape[axis] for array, axis in pairs if axis is not None)
    batched = [
        jnp.broadcast_to(array, (size, *array.shape))
        if axis is None
        else jnp.moveaxis(array, axis, 0)
        for array, axis in pairs
    ]
    like = [jax.ShapeDtypeStruct((size, *each.shape), each.dtype) for each in results]
    return push(jax.vmap(pull_back), batched[:count], batched[count:], like), [0] * len(results)


_tangent.def_impl(_evaluate)
_tangent.def_abstract_eval(lambda *_, results, **__: results)
mlir.register_lowering(_tangent, mlir.lower_fun(_evaluate))
ad.primitive_transposes[_tangent] = _transpose
ad.primitive_jvps[_tangent] = _differentiate
batching.primitive_batchers[_tangent] = _batch
