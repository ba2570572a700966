"""bridge(). Importing this imports no array library."""

import functools
from collections.abc import Callable
from importlib import import_module
from typing import Any

from interop._util.imports import Waiting, is_imported

# For a function's library: the one whose callers get gradients.
_PARTNERS = {"jax": "torch", "torch": "jax"}


def _call_converted(function: Callable[..., Any], home: str, args: Any, keywords: Any) -> Any:
    """Calls it through convert(), for a caller that has no gradients or is of the same library."""
    from interop._convert import batches, libraries, nesting, targets
    from interop._convert.hooks import HOST

    nest = nesting.Nest((args, keywords), "arguments")
    arrays, sources = [*nest.arrays], [*map(libraries.of_array, nest.arrays)]
    foreign = [at for at, library in enumerate(sources) if not library or library.name != home]
    if not foreign:
        return function(*args, **keywords)
    caller = arrays[foreign[0]] if sources[foreign[0]] else "interop"
    pairs = zip(sources, arrays, strict=True)
    places = [libraries.place_of(library, array) for library, array in pairs if library]
    gpu = next((each for each in places if each not in (None, HOST)), None)
    there = targets.made_from(home, None, gpu, None, None)
    given = [arrays[at] for at in foreign]
    moved = batches.converted(given, there, True, lambda at: nest.name_of(foreign[at]))
    for at, array in zip(foreign, moved, strict=True):
        arrays[at] = array
    args, keywords = nest.rebuilt(arrays)
    back = targets.made_from(caller, None, None, None, None).but(may_detach=True)
    return batches.convert(function(*args, **keywords), back, "result")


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
        module = import_module(f"interop._bridge.{self._home}_in_{_PARTNERS[self._home]}")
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
    from interop.adapters.torch.ops import compiler

    made.as_one_step = compiler.as_one_step(made.dispatch)


_unseen = Waiting("torch._dynamo", _show_to_compiler)


def bridge(function: Callable[..., Any], library: Any, example: Any = None) -> Callable[..., Any]:
    """Make a function of JAX or torch callable, and differentiable, with another library's arrays.

    A JAX function then runs inside a torch model, and a torch function inside JAX's transforms. Its
    own library works out its gradients, which only arrays among its arguments get.

    Args:
        function: It runs as it would in its own library. Pass `jax.jit(f)` to have `f` compiled.
        library: The function's, "jax" or "torch".
        example: For a torch function that refuses the made-up values of its trial run under
            `jax.jit`: a tuple of real arguments, or a dict of keywords. None leaves one out.

    Returns:
        A function whose results are arrays of its caller's library. Its arguments and results may
            be nested.

    Examples:
        >>> import jax, torch
        >>> x = torch.zeros(2, requires_grad=True)
        >>> interop.bridge(jax.numpy.sin, "jax")(x).sum().backward()
        >>> x.grad
        tensor([1., 1.])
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
