"""bridge(). Importing this imports no array library."""

import functools
from collections.abc import Callable
from importlib import import_module
from typing import Any

from interop._runtime.imports import Waiting, is_imported

# For a function's library: the one whose callers get gradients.
_PARTNERS = {"jax": "torch", "torch": "jax"}


def _call_converted(function: Callable[..., Any], home: str, args: Any, keywords: Any) -> Any:
    """For a caller that has no gradients, or is of the function's own library."""
    from interop._convert import batches, libraries, nesting, targets
    from interop._registry.conversions import HOST

    nest = nesting.Nest((args, keywords), "arguments")
    arrays = [(each, libraries.of_array(each)) for each in nest.arrays]
    foreign = [each for each in arrays if not each[1] or each[1].name != home]
    if not foreign:
        return function(*args, **keywords)
    places = [libraries.place_of(library, array) for array, library in arrays if library]
    gpu = next((each for each in places if each not in (None, HOST)), None)
    there = targets.made_from(home, None, gpu, None, None)
    moved = batches.converted([array for array, _ in foreign], there, True, nest.name_of)
    by_id = {id(array): new for (array, _), new in zip(foreign, moved, strict=True)}
    args, keywords = nest.rebuilt([by_id.get(id(each), each) for each in nest.arrays])
    back = targets.made_from(foreign[0][0] if foreign[0][1] else "interop", None, None, None, None)
    return batches.convert(function(*args, **keywords), back.but(may_detach=True), "result")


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
    def __init__(self, function: Callable[..., Any], home: str, example: Any) -> None:
        self._function, self._home, self._example = function, home, example
        self.as_one_step: Callable[..., Any] | None = None
        """`dispatch`, in the form that torch's compiler calls and does not read."""
        functools.update_wrapper(self, function, ("__name__", "__doc__"), ())

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        step = self.dispatch if self.as_one_step is None else self.as_one_step
        return step(*args, **keywords)

    def __reduce__(self) -> Any:
        return bridge, (self._function, self._home, self._example)

    @functools.cached_property
    def _crossing(self) -> Any:
        module = import_module(f"interop.adapters.bridges.{self._home}_in_{_PARTNERS[self._home]}")
        name = getattr(self._function, "__name__", type(self._function).__name__)
        example = () if self._example is None else (self._example,)
        return module.Crossing(self._function, name, *example)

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


def bridge(function: Callable[..., Any], library: Any, example: Any = None) -> Callable[..., Any]:
    """Make a function of JAX or torch callable, and differentiable, with another library's arrays.

    A JAX function then runs inside a torch model, and a torch function inside JAX's transforms. Its
    own library works out its gradients, which only arrays among its arguments get. Arguments and
    results may be nested, and the results are arrays of the caller's library.

    Args:
        function: It runs as it would in its own library. Pass `jax.jit(f)` to have `f` compiled.
        library: The function's, "jax" or "torch".
        example: For a torch function that refuses the made-up values of its trial run under
            `jax.jit`: a tuple of real arguments, or a dict of keywords. None leaves one out.
    """
    if not callable(function):
        raise TypeError(f"bridge() takes a function first, not a {type(function).__name__}")
    home = _name_of(library)
    if example is not None and home == "jax":
        raise ValueError("example is for a torch function. A JAX function has no trial run")
    if example is not None and type(example) not in (tuple, dict):
        raise TypeError(
            f"example must be a tuple of arguments or a dict, not a {type(example).__name__}"
        )
    made = _Bridge(function, home, example)
    if home == "jax":
        _unseen.add(made)
    return made


bridge.__module__ = "interop"  # which a pickle names
