"""A JAX function called with tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch

from interop._bridge import autograd, calls, running, trees
from interop._bridge.live import Live
from interop._bridge.programs import Program, as_numbers
from interop.adapters.jax import private as jax_private
from interop.adapters.torch import private

_WIDE = torch.float64, torch.complex128
_MOST_PROGRAMS = 64
_JITTED = type(jax.jit(abs))


def _is_tensor(array: Any) -> bool:
    return isinstance(array, torch.Tensor)


def _is_foreign(array: Any) -> bool:
    return not isinstance(array, jax.Array)


def _type_of(leaf: Any) -> Any:
    return leaf if type(leaf) in running.NUMBERS else autograd.type_in_jax(leaf)


class _Jitted:
    """A function from jax.jit. JAX traces it, by its own rules, and we compile each trace."""

    def __init__(self, function: Any, options: Any) -> None:
        self._function, self._programs = function, dict[Any, Any]()
        self._places, self._names = options.static_argnums, options.static_argnames

    def split(self, args: Any, keywords: Any) -> tuple[list[Any], Callable[..., Any]]:
        """The leaves that are not static, and the function from others to the arguments."""
        if not (self._places or self._names):
            leaves, tree = jax.tree.flatten((args, keywords))
            return leaves, tree.unflatten
        places = {at % len(args) for at in self._places if -len(args) <= at < len(args)}
        fixed = {at: trees.settled(args[at]) for at in places}
        named = {key: trees.settled(keywords[key]) for key in self._names if key in keywords}
        args = [None if at in fixed else each for at, each in enumerate(args)]
        leaves, tree = jax.tree.flatten((args, keywords | dict.fromkeys(named)))

        def join(others: Any) -> Any:
            args, keywords = tree.unflatten(others)
            return [fixed.get(at, each) for at, each in enumerate(args)], keywords | named

        return leaves, join

    def _compile(self, traced: Any, types: Sequence[Any], join: Any) -> tuple[Program, Any]:
        def flat(*arrays: Any) -> list[Any]:
            args, keywords = join(arrays)
            return jax.tree.leaves(self._function(*args, **keywords))

        inputs = [jax.typeof(x) if type(x) in running.NUMBERS else x for x in types]
        return Program(flat, inputs), jax.tree.structure(traced.out_info)

    def call(self, leaves: list[Any], join: Any) -> Any:
        args, keywords = join(types := [*map(_type_of, leaves)])
        traced = self._function.trace(*args, **keywords)
        found = self._programs.pop(traced.jaxpr, None) or self._compile(traced, types, join)
        program, tree = self._programs[traced.jaxpr] = found
        if len(self._programs) > _MOST_PROGRAMS:
            self._programs.pop(next(iter(self._programs)), None)
        numbers = [each if type(each) in running.NUMBERS else None for each in leaves]
        if numbers.count(None) < len(leaves) and running.is_traced(leaves):
            program = program.with_numbers(numbers)  # an operator takes only tensors
            leaves = [each for each in leaves if type(each) not in running.NUMBERS]
        return tree.unflatten(autograd.apply(program, leaves))


def _plain(leaf: Any) -> Any:
    """An array or a Python number, or else None."""
    if _is_tensor(leaf) or type(leaf := trees.settled(leaf)) in running.NUMBERS:
        return leaf
    if isinstance(leaf, np.generic):
        return np.asarray(leaf)
    return leaf if trees.is_array(leaf) else None


class Crossing:
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function, self._name = function, name
        options = None
        if jax_private.jit_options and isinstance(function, _JITTED):
            options = getattr(function, jax_private.jit_options, None)
        self._jitted = options and _Jitted(function, options)

    def _mode_for(self, arrays: Sequence[Any]) -> Any:
        """Turns on x64 for 64-bit floats, which JAX would otherwise round."""
        if torch.compiler.is_exporting() or private.is_tracing():
            raise NotImplementedError(
                f"torch.export and torch.jit.trace cannot store {self._name}, a JAX function"
            )
        is_wide = any(_is_tensor(each) and each.dtype in _WIDE for each in arrays)
        return running.x64_mode(is_wide or jax.config.jax_enable_x64)

    def _call_live(self, arguments: trees.Split) -> Any:
        function, name, given = self._function, self._name, arguments.outline
        outlines: list[trees.Outline] = []

        def flat(*arrays: Any) -> list[Any]:
            outline, results = calls.call(function, given, arrays)
            if not outlines:
                outlines.append(outline)
            elif is_traced and outline != outlines[0]:
                raise RuntimeError(
                    f"{name} gave a result that is no array, and not the one that it gave when "
                    "torch compiled it. Make it an array"
                )
            return [*map(as_numbers, results)]

        is_traced = running.is_traced(arguments.arrays)
        program = Live(flat, name, [*map(autograd.type_in_jax, arguments.arrays)])
        results = autograd.apply(program, arguments.arrays)
        if is_traced and calls.has_changes(outlines[0]):
            raise RuntimeError(
                f"{name} changed a container among its arguments, which torch's compiler would "
                "not pass on. Return the new values"
            )
        return calls.finish(arguments, outlines[0], results)

    def call(self, args: Any, keywords: Any) -> Any:
        if self._jitted and not jax.config.jax_disable_jit:
            leaves, join = self._jitted.split(args, keywords)
            leaves = [*map(_plain, leaves)]
            if any(map(_is_tensor, leaves)) and all(each is not None for each in leaves):
                with self._mode_for(leaves):
                    return self._jitted.call(leaves, join)
        arguments = trees.Split((args, keywords), _is_foreign, _is_tensor)
        if not any(map(_is_tensor, arguments.arrays)):
            return NotImplemented
        with self._mode_for(arguments.arrays):
            return self._call_live(arguments)
