"""A JAX function that nobody compiled. Each call runs its Python code, as in JAX."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from interop._bridge import values
from interop._bridge.programs import Mask, picked, replaced, tolerance, with_axis
from interop.adapters.jax.dtypes import enable_x64
from interop.adapters.jax.ops.gradients import is_inexact


@jax.jit
def _summary(results: list[Any]) -> Any:
    """Gives for each result a sum with scattered signs, and how far rounding could move that.

    They are given as integers, which nothing differentiates.
    """
    rows = []
    for result in filter(is_inexact, jax.lax.stop_gradient(results)):
        flat = (result.real + result.imag).ravel().astype("float32")
        flat = jnp.where(jnp.isfinite(flat), flat, 0)
        is_odd = (jnp.arange(flat.size, dtype="uint32") * np.uint32(0x9E3779B1)) >> 31
        room = max(tolerance(jnp.finfo(each).eps) for each in (result.dtype, "float32"))
        rows.append([jnp.where(is_odd, -flat, flat).sum(), float(room) * jnp.linalg.norm(flat)])
    return jax.lax.bitcast_convert_type(jnp.array(rows, "float32").reshape(-1, 2), "int32")


@jax.jit
def _differs(first: Any, again: Any) -> Any:
    first, again = (jax.lax.bitcast_convert_type(each, "float32") for each in (first, again))
    return (abs(first[:, 0] - again[:, 0]) > jnp.maximum(first[:, 1], again[:, 1])).any()


def _conjugates(arrays: Sequence[Any]) -> list[Any]:
    """Conjugates complex arrays, since torch's gradients are the conjugates of JAX's."""
    return [each.conj() if jnp.iscomplexobj(each) else each for each in arrays]


def _gate(used: list[bool]) -> Callable[..., Any]:
    """Passes results on. `used` says later which have a gradient. JAX must know that the others'
    are zero, or it could multiply them by an infinite slope."""

    def backward(_: None, upstream: Sequence[Any]) -> tuple[Any, ...]:
        zeros = (jax.custom_derivatives.SymbolicZero(jax.typeof(each)) for each in upstream)
        return tuple(replaced(zeros, used, picked(upstream, used)))

    gate = jax.custom_vjp(lambda *results: results)
    gate.defvjp(lambda *results: (results, None), backward)
    return gate


def _zeros(kind: Any) -> Any:
    return np.broadcast_to(np.zeros((), kind.dtype if is_inexact(kind) else jax.float0), kind.shape)


class Live:
    """A JAX function that runs anew at each call, with a Program's methods.

    Whatever repeats its pass needs the summary of the first.
    """

    is_live = True

    def __init__(self, function: Callable[..., Any], name: str, inputs: Sequence[Any]) -> None:
        self.compiled, self._name, self.inputs = function, name, inputs
        self.has_x64 = jax.config.jax_enable_x64

    def _derived(self, function: Callable[..., Any], inputs: Sequence[Any]) -> "Live":
        derived = Live(function, self._name, inputs)
        derived.has_x64 = self.has_x64
        return derived

    @functools.cached_property
    def results(self) -> list[Any]:
        """Gives the types of the results, for which only torch's compiler asks."""
        with enable_x64(self.has_x64):
            return jax.eval_shape(lambda *arrays: self.compiled(*arrays), *self.inputs)

    def summarized(self) -> "Live":
        """Gives the same function, with the summary of its results after them."""
        return self._derived(lambda *x: [*(made := self.compiled(*x)), _summary(made)], self.inputs)

    def linearize(self, arrays: Sequence[Any], wanted: Mask) -> tuple[list[Any], Any, Any]:
        """Runs the forward pass.

        It gives the results, their summary, and the function from `used` and the upstream gradients
        to those of the inputs.
        """
        latest: list[bool] = []

        def moved(*some: Any) -> list[Any]:
            results = self.compiled(*replaced(arrays, wanted, some))
            return [*_gate(latest)(*results)] if len(results) > 1 else results

        results, pull = jax.vjp(moved, *picked(arrays, wanted))
        kinds = [*map(jax.typeof, results)]

        def pull_back(used: Mask, upstream: Sequence[Any]) -> list[Any]:
            latest[:] = used
            return _conjugates(pull(replaced(map(_zeros, kinds), used, _conjugates(upstream))))

        return results, _summary(results), pull_back

    def gradients(self, wanted: Mask, used: Mask, more: Sequence[Any]) -> "Live":
        """Gives the gradients' function, of the inputs, the summary and the upstream gradients.

        `more` types the last two.
        """

        def both(*arrays: Any) -> list[Any]:
            inputs, (summary, *upstream) = arrays[: len(wanted)], arrays[len(wanted) :]

            def moved(*some: Any) -> tuple[list[Any], Any]:
                results = self.compiled(*replaced(inputs, wanted, some))
                return picked(results, used), _summary(results)

            _, pull, again = jax.vjp(moved, *picked(inputs, wanted), has_aux=True)
            differs = values.under(_differs(summary, again))
            if differs and np.any(jax.device_get(differs.array)):
                raise RuntimeError(
                    f"{self._name} gave other results when its backward pass repeated it: its "
                    "weights, state or random keys have changed. Pass those as arguments"
                )
            return _conjugates(pull(_conjugates(upstream)))

        return self._derived(both, [*self.inputs, *more])

    def over_batch(self, size: int, axes: tuple[int | None, ...]) -> "Live":
        inputs = [with_axis(*each, size) for each in zip(self.inputs, axes, strict=True)]
        return self._derived(jax.vmap(self.compiled, axes), inputs)
