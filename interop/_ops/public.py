"""op(), empty_like() and get_include()."""

import functools
import os
from collections.abc import Callable, Iterable
from typing import Any, Protocol, cast

from interop import _native, adapters
from interop._ops import buffers, compiler, eager
from interop._ops.definition import Definition, Keywords, symbolic_shape
from interop.adapters.record import Adapter

Caller = Callable[[Definition, tuple[Any, ...], Keywords], Any]
_callers: dict[type, Caller] = {}


class Op(Protocol):
    """What op() makes of a body."""

    def __call__(self, *inputs: Any, **keywords: Any) -> Any: ...

    def gradient(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        """Decorates `rule(*upstream, *inputs, **keywords)`, which gives each input's gradient."""

    def torch_op(self, *inputs: Any, **keywords: Any) -> Any:
        """The torch.library operator that such a call becomes under torch.compile."""


def _call_eagerly(library: Adapter, op: Definition, inputs: Any, keywords: Keywords) -> Any:
    if len(inputs) > 1 and (jax := adapters.in_use("jax")) and any(map(jax.is_traced, inputs)):
        return adapters.op_support("jax").call(op, inputs, keywords)
    return eager.run(op, library, inputs, keywords)


def _caller_for(cls: type) -> Caller:
    library = adapters.record_for(cls) or buffers.ADAPTER
    caller = library.call_op or functools.partial(_call_eagerly, library)
    # A class of the program's own is not kept alive.
    if cls.__module__.startswith(library.name):
        _callers[cls] = caller
    return caller


def op(
    *,
    out: Callable[..., Any] | None,
    contiguous: bool = True,
    writes: Iterable[str] | None = None,
) -> Callable[[Callable[..., Any]], Op]:
    """Make a function of any library's arrays from `body(stream, *outputs, *inputs, **keywords)`.

    `out` gets the inputs' shapes and dtypes, and the keywords, and gives `(shape, dtype)` or a list
    of such pairs. The results are arrays of the first input's library. The body gets Buffers that
    are ready on `stream`, which is None on the host, and valid until it returns. With `contiguous`,
    an input in another layout is copied first. `writes` names the inputs that it changes; an op
    with no outputs may by default change any.
    """
    if out is not None and not callable(out):
        raise TypeError(f"out must be a function that gives (shape, dtype), not {out!r}")

    def decorate(body: Callable[..., Any]) -> Op:
        definition = Definition(body, out, contiguous, writes)
        defaults = definition.defaults

        def call(*inputs: Any, **keywords: Any) -> Any:
            if not inputs:
                raise TypeError(f"op {definition.name} needs an array, passed by position")
            caller = _callers.get(type(inputs[0])) or _caller_for(type(inputs[0]))
            return caller(definition, inputs, defaults | keywords if defaults else keywords)

        def gradient(rule: Callable[..., Any]) -> Callable[..., Any]:
            definition.set_rule(rule)
            return rule

        def torch_op(*inputs: Any, **keywords: Any) -> Any:
            return adapters.op_support("torch").operator_for(
                definition, inputs, defaults | keywords
            )

        # Not functools.wraps(), since the body's signature is not the op's.
        for name in ("__module__", "__name__", "__qualname__", "__doc__"):
            setattr(call, name, getattr(body, name, None if name == "__doc__" else definition.name))
        vars(call).update(gradient=gradient, torch_op=torch_op)
        compiler.keep_whole(call)
        return cast(Op, call)

    return decorate


def empty_like(array: Any, shape: Any = None, dtype: Any = None) -> Any:
    """A new C-contiguous array of the same library and device as `array`.

    It comes from that library's own allocator, on its current stream. For a Buffer, that is its
    resource and its recorded stream.
    """
    library = buffers.ADAPTER if type(array) is _native.Buffer else adapters.record_for(type(array))
    if not library or not library.empty_like:
        raise adapters.not_an_array("empty_like()", array)
    like = array if library.address or library.call_op else _native.wrap(array)
    shape = tuple(like.shape) if shape is None else symbolic_shape(shape)
    return library.empty_like(
        array, shape, _native.as_dtype(like.dtype if dtype is None else dtype)
    )


def get_include() -> str:
    """The folder that has interop.h."""
    return os.path.join(os.path.dirname(os.path.dirname(__file__)), "include")


compiler.keep_whole(empty_like)
