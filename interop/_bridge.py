"""bridge(). Importing this imports no array library."""

import functools
from collections.abc import Callable
from importlib import import_module
from typing import Any

from interop._convert.public import convert
from interop._runtime.imports import Waiting, is_imported

# For a function's library: the one whose callers get gradients.
_PARTNERS = {"jax": "torch", "torch": "jax"}


def _call_converted(function: Callable[..., Any], home: str, args: Any, keywords: Any) -> Any:
    """For a caller that has no gradients, or is of the function's own library."""
    from interop._convert import libraries, nesting

    nest = nesting.Nest((args, keywords), "arguments")
    sources = [*map(libraries.of_array, nest.arrays)]
    for index, library in enumerate(sources):
        if library and library.name == _PARTNERS[home]:
            raise TypeError(
                f"{nest.name_of(index)} is in a container that bridge() cannot open, and would get "
                "no gradient. Pass the arrays in a dict"
            )
    for array, library in zip(nest.arrays, sources, strict=True):
        if not library or library.name != home:
            args, keywords = convert((args, keywords), home)
            return convert(function(*args, **keywords), array if library else "interop")
    return function(*args, **keywords)


def _name_of(library: Any) -> str:
    from interop._convert import libraries

    name = library if isinstance(library, str) else libraries.meant_by(library).name
    if name not in _PARTNERS:
        raise ValueError(
            f"library must be 'jax' or 'torch', which can differentiate, not {name!r}. "
            "For a function of another library, see op()"
        )
    return name


class _Bridge:
    def __init__(self, function: Callable[..., Any], home: str) -> None:
        self._function, self._home = function, home
        self.as_one_step: Callable[..., Any] | None = None
        """`dispatch`, in the form that torch's compiler calls and does not read."""
        functools.update_wrapper(self, function, ("__name__", "__doc__"), ())

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        step = self.dispatch if self.as_one_step is None else self.as_one_step
        return step(*args, **keywords)

    def __reduce__(self) -> Any:
        return bridge, (self._function, self._home)

    @functools.cached_property
    def _crossing(self) -> Any:
        module = import_module(f"interop.adapters.bridges.{self._home}_in_{_PARTNERS[self._home]}")
        name = getattr(self._function, "__name__", type(self._function).__name__)
        return module.Crossing(self._function, name)

    def dispatch(self, /, *args: Any, **keywords: Any) -> Any:
        if is_imported(_PARTNERS[self._home]):
            result = self._crossing.call(args, keywords)
            if result is not NotImplemented:
                return result
        return _call_converted(self._function, self._home, args, keywords)


def _show_to_compiler(made: _Bridge) -> None:
    from interop.adapters.torch import compiler

    made.as_one_step = compiler.as_one_step(made.dispatch)


_unseen = Waiting("torch._dynamo", _show_to_compiler)


def bridge(function: Callable[..., Any], library: Any) -> Callable[..., Any]:
    """A function of `library`, "jax" or "torch", for callers with another library's arrays.

    A JAX function then runs inside a torch model, and a torch function inside JAX's transforms. Its
    own library works out its gradients. Arguments and results may be nested, and the results are
    arrays of the caller's library. An argument that is no array is a constant, and must be
    hashable. Only arrays that are arguments get gradients.
    """
    if not callable(function):
        raise TypeError(f"bridge() takes a function first, not a {type(function).__name__}")
    home = _name_of(library)
    made = _Bridge(function, home)
    if home == "jax":
        _unseen.add(made)
    return made
