"""A compiled JAX function from arrays to arrays, and those that torch's transforms need of it."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from interop.adapters.jax.dtypes import enable_x64

Mask = tuple[bool, ...]


def picked(values: Iterable[Any], mask: Iterable[bool]) -> list[Any]:
    return [each for each, is_picked in zip(values, mask, strict=True) if is_picked]


def replaced(values: Iterable[Any], mask: Iterable[bool], others: Iterable[Any]) -> list[Any]:
    given = iter(others)
    return [next(given) if marked else each for each, marked in zip(values, mask, strict=True)]


def tolerance(epsilon: float) -> float:
    """Says how far two passes may differ, relative to their size, if they add in other orders."""
    return 2 * epsilon if epsilon > 1e-4 else epsilon ** (2 / 3)


def type_of(array: Any) -> Any:
    return jax.ShapeDtypeStruct(array.shape, array.dtype, weak_type=array.weak_type)


def with_axis(kind: Any, axis: int | None, size: int) -> Any:
    if axis is None:
        return kind
    return jax.ShapeDtypeStruct((*kind.shape[:axis], size, *kind.shape[axis:]), kind.dtype)


def _is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def as_numbers(array: Any) -> Any:
    return jax.random.key_data(array) if isinstance(array, jax.Array) and _is_key(array) else array


def _own(array: Any) -> Any:
    """Gives a result memory of its own, since torch may write to what JAX would share with an input
    or another result.
    """
    return jnp.copy(as_numbers(array))


def _recipe(leaf: Any, inputs: Sequence[Any], residuals: list[Any]) -> Callable[..., Any]:
    """How the backward pass gets a value of the forward pass, from the inputs and residuals."""
    if not isinstance(leaf, jax.core.Tracer):
        return lambda _: leaf
    for place, each in enumerate(inputs):
        if each is leaf:
            return lambda kept: kept[place]
    at, kind = len(inputs) + len(residuals), _is_key(leaf) and jax.random.key_impl(leaf)
    residuals.append(leaf)
    return lambda kept: jax.random.wrap_key_data(kept[at], impl=kind) if kind else kept[at]


def _remembered(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def get(self: "Program", *arguments: Any) -> Any:
        if (key := (method, *arguments)) not in self.derived:
            with enable_x64(self.has_x64):
                self.derived[key] = method(self, *arguments)
        return self.derived[key]

    return get


class Halves(NamedTuple):
    forward: "Program"
    """It gives the results, and then the residuals: what else the backward pass needs."""
    linearized: Callable[[Sequence[Any]], Callable[..., Any]]
    """For the inputs and residuals: the function from tangents to those of the results."""
    needs: Mask
    """The inputs that this reads."""


class Program:
    """A JAX function that is traced once, for one set of types.

    `wanted` marks the inputs that get gradients, and `used` the results that have them. Zeros for
    the others could turn into NaN.
    """

    is_live = False

    def __init__(self, function: Callable[..., Any], inputs: Iterable[Any]) -> None:
        self.inputs, self.has_x64 = [*map(type_of, inputs)], jax.config.jax_enable_x64
        traced = jax.make_jaxpr(lambda *arrays: [*map(_own, function(*arrays))])(*self.inputs)
        self.results = traced.out_avals
        self._function = jaxpr_as_fun(traced)
        # The inputs say on which device it runs, even those that it does not read.
        self.compiled = jax.jit(self._function, keep_unused=True)
        self.derived: dict[Any, Any] = {}

    def stop_using_graphs(self) -> None:
        no_graphs = {"xla_gpu_enable_command_buffer": ""}
        self.compiled = jax.jit(self._function, keep_unused=True, compiler_options=no_graphs)

    def _linearize(self, arrays: Sequence[Any], wanted: Mask) -> Any:
        def moved(*some: Any) -> Any:
            return self._function(*replaced(arrays, wanted, some))

        return jax.linearize(moved, *picked(arrays, wanted))

    def _pull_back(self, linear: Any, wanted: Mask, used: Mask, upstream: Any) -> list[Any]:
        """Works out the inputs' gradients for torch, whose own are the conjugates of JAX's."""
        inputs = picked(self.inputs, wanted)
        transposed = jax.linear_transpose(lambda *moved: picked(linear(*moved), used), *inputs)
        return [*map(jnp.conj, transposed([*map(jnp.conj, upstream)]))]

    @_remembered
    def halves(self, wanted: Mask) -> Halves:
        found: dict[str, Any] = {}

        def forward(*arrays: Any) -> list[Any]:
            results, linear = self._linearize(arrays, wanted)
            leaves, found["tree"] = jax.tree.flatten(linear)
            residuals: list[Any] = []
            found["recipes"] = [_recipe(leaf, arrays, residuals) for leaf in leaves]
            found["needs"] = tuple(any(each is leaf for leaf in leaves) for each in arrays)
            return [*results, *residuals]

        def linearized(kept: Sequence[Any]) -> Any:
            return jax.tree.unflatten(found["tree"], [get(kept) for get in found["recipes"]])

        return Halves(Program(forward, self.inputs), linearized, found["needs"])

    @_remembered
    def backward(self, wanted: Mask, used: Mask) -> "Program":
        """Gives the backward pass, a function of the inputs that it needs, the residuals and the
        upstream gradients.
        """
        forward, linearized, needs = self.halves(wanted)
        residuals = forward.results[len(self.results) :]
        given = (*needs, *[True] * len(residuals))

        def backward(*arrays: Any) -> list[Any]:
            linear = linearized(replaced([None] * len(given), given, arrays))
            return self._pull_back(linear, wanted, used, arrays[sum(given) :])

        kept = picked([*self.inputs, *residuals], given)
        return Program(backward, [*kept, *picked(self.results, used)])

    @_remembered
    def gradients(self, wanted: Mask, used: Mask) -> "Program":
        """Gives the gradients as a function of the inputs and the upstream gradients, so that it
        can be differentiated in turn.
        """

        def both(*arrays: Any) -> list[Any]:
            _, linear = self._linearize(arrays[: len(wanted)], wanted)
            return self._pull_back(linear, wanted, used, arrays[len(wanted) :])

        return Program(both, [*self.inputs, *picked(self.results, used)])

    @_remembered
    def over_batch(self, size: int, axes: tuple[int | None, ...]) -> "Program":
        inputs = [with_axis(*each, size) for each in zip(self.inputs, axes, strict=True)]
        return Program(jax.vmap(self._function, axes), inputs)

    def with_numbers(self, numbers: Sequence[Any]) -> "Program":
        """Gives the same function, of only the inputs for which `numbers` has None."""
        free = [each is None for each in numbers]

        def bound(*arrays: Any) -> list[Any]:
            return self._function(*replaced(numbers, free, arrays))

        with enable_x64(self.has_x64):
            return Program(bound, picked(self.inputs, free))
