"""op(), empty_like() and get_include()."""

import functools
import os
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Literal, Unpack, overload

from interop import _native
from interop._ops import eager, groups, numbers
from interop._ops.definition import Definition, Keywords, Options, symbolic_shape
from interop._ops.hooks import FOR_BUFFERS, OPS, OpHooks
from interop._registry import lookup

if TYPE_CHECKING:
    from interop._ops.types import Decorator, Keyed, OneOutput

Caller = Callable[[Definition, tuple[Any, ...], Keywords], Any]
_callers: dict[type, Caller] = {}
_functions: "weakref.WeakSet[Callable[..., Any]]" = weakref.WeakSet()


def _show_to_compiler(functions: Iterable[Callable[..., Any]], library: OpHooks) -> None:
    if library.register_function:
        for function in list(functions):
            library.register_function(function)


def _call_eagerly(library: OpHooks, op: Definition, inputs: Any, keywords: Keywords) -> Any:
    for other in OPS.in_use() if len(inputs) > 1 else ():
        if other.is_traced and other.call_op and any(map(other.is_traced, inputs)):
            return other.call_op(op, inputs, keywords)
    return eager.run(op, library, inputs, keywords)


def _library_of(cls: type) -> OpHooks:
    adapter = lookup.record_for(cls)
    return OPS.of(adapter.name) if adapter else FOR_BUFFERS


def _caller_for(array: Any) -> Caller:
    cls = type(array)
    library = _library_of(cls)
    caller = library.call_op or functools.partial(_call_eagerly, library)
    # A class of the program's own is not kept alive.
    if cls.__module__.startswith(library.adapter.name) and not numbers.is_number(array):
        _callers[cls] = caller
    return caller


def _call_in_general(op: Definition, inputs: Any, keywords: Keywords) -> Any:
    """Calls an op with an input whose type is not known to be an array's."""
    flat, keywords = groups.flattened(inputs, keywords)
    if not flat or (numbers.is_number(flat[0]) and not hasattr(flat[0], "shape")):
        raise TypeError(f"op {op.name} needs an array, passed by position, before any number")
    for place, each in enumerate(flat):
        if type(each) in _callers:
            continue
        if place and numbers.is_number(each):
            flat[place] = numbers.as_array(_library_of(type(flat[0])), flat[0], each)
        else:
            _caller_for(each)
    return (_callers.get(type(flat[0])) or _caller_for(flat[0]))(op, tuple(flat), keywords)


def _decorate(options: Options, body: Callable[..., Any]) -> Callable[..., Any]:
    definition = Definition(body, options)
    defaults = definition.defaults

    def dispatch(*inputs: Any, **keywords: Any) -> Any:
        keywords = defaults | keywords if defaults else keywords
        caller = None
        for each in inputs[::-1]:
            if not (caller := _callers.get(type(each))):
                break
        return (caller or _call_in_general)(definition, inputs, keywords)

    def call(*inputs: Any, **keywords: Any) -> Any:
        """A compiler reads the function that it is given, so the work is in another."""
        return dispatch(*inputs, **keywords)

    def gradient(rule: Any = None, *, needs: Iterable[str] | None = None) -> Any:
        if rule is None and needs is not None:
            return functools.partial(gradient, needs=needs)
        definition.set_rule(rule, needs)
        return rule

    def torch_op(*inputs: Any, **keywords: Any) -> Any:
        operator_for = OPS.of("torch").operator_for
        assert operator_for
        return operator_for(definition, inputs, defaults | keywords)

    # Not functools.wraps(), since the body's signature is not the op's.
    for key in ("__module__", "__name__", "__qualname__", "__doc__"):
        setattr(call, key, getattr(body, key, None if key == "__doc__" else definition.name))
    vars(call).update(gradient=gradient, torch_op=torch_op)
    keep_whole(call)
    keep_whole(dispatch)
    return call


def keep_whole(function: Callable[..., Any]) -> None:
    """Has each library's compiler call it, and not read its code."""
    _functions.add(function)
    for library in OPS.in_use():
        _show_to_compiler([function], library)


@overload
def op(*, out: Callable[..., tuple[Any, Any]], **options: "Unpack[Keyed]") -> "OneOutput": ...
@overload
def op(*, out: None, **options: "Unpack[Keyed]") -> "Decorator[None]": ...
@overload
def op(
    *, out: Callable[..., list[Any]], **options: "Unpack[Keyed]"
) -> "Decorator[tuple[Any, ...]]": ...
def op(
    *,
    out: Callable[..., Any] | None,
    contiguous: bool = True,
    writes: Iterable[str] | None = None,
    pure: bool = False,
    name: str | None = None,
    order: Literal["C", "K"] = "C",
    batched: bool = False,
    autocast: Literal["low", "float32"] | None = None,
) -> Any:
    """Make a function of any library's arrays from `body(stream, *outputs, *inputs, **keywords)`.

    An input is an array, a number, None, or a list of those. The body gets Buffers that are ready
    on `stream`, which is None on the host, and valid until it returns.

    Args:
        out: Gets each input's `shape`, `dtype`, `ndim` and `size`, and the keywords that it names.
            Gives `(shape, dtype)`, or a list of such pairs for a tuple of results. None: no output.
        contiguous: Whether an input in another layout is copied first, and back if it is written.
        writes: The names of the inputs that the body changes. An op with no outputs may by default
            change any but a JAX array, a broadcast one, or a tensor that requires grad. If its
            inputs overlap, it then waits for the GPU, to see which changed.
        pure: Whether two calls with the same inputs agree. A compiler may then merge, hoist or
            repeat them, and a jitted function is spared JAX's slower dispatch for effects.
        name: What an exported torch model knows it by. By default, its module's name and its own.
            Of several ops with one `name`, the latest counts.
        order: With "K", arrays with as many axes as the first input follow its layout, such as
            channels last. JAX's arrays are always in C order.
        batched: Whether the body and `out` take more axes in front of every array, so that `vmap`
            calls the body once, and not for each row.
        autocast: Under torch's autocast, "low" casts floating inputs to its dtype, and "float32"
            to that. float64 and written inputs are left alone.

    Returns:
        A decorator. The function that it makes gives arrays of its first input's library. It has
            `gradient`, a decorator for its rule, and `torch_op`, which gives its torch operator.

    Examples:
        >>> @interop.op(out=lambda x: (x.shape, x.dtype), pure=True)
        ... def backwards(stream, out, x):
        ...     out.copy_from(x[::-1], stream=stream)
        >>> backwards(numpy.arange(3))
        array([2, 1, 0])
    """
    if out is not None and not callable(out):
        raise TypeError(f"out must be a function that gives (shape, dtype), not {out!r}")
    if name is not None and not (isinstance(name, str) and name):
        raise TypeError(f"name must be a string such as 'package.shrink', not {name!r}")
    if order not in ("C", "K"):
        raise ValueError(f"order must be 'C' or 'K', not {order!r}")
    if autocast not in (None, "low", "float32"):
        raise ValueError(f"autocast must be 'low', 'float32' or None, not {autocast!r}")
    options = Options(out, contiguous, writes, pure, name, order, batched, autocast)
    return functools.partial(_decorate, options)


def empty_like(array: Any, shape: Any = None, dtype: Any = None) -> Any:
    """Allocate a C-contiguous array of the same library and device as another.

    Args:
        array: An array of any library, or a Buffer.
        shape: By default, the array's.
        dtype: By default, the array's.

    Returns:
        An array from that library's own allocator, on its current stream. For a Buffer, that is
            its resource and its recorded stream.

    Examples:
        >>> interop.empty_like(numpy.ones(3), shape=(2, 2)).shape
        (2, 2)
    """
    library = _library_of(type(array))
    if library is FOR_BUFFERS and type(array) is not _native.Buffer:
        raise lookup.not_an_array("empty_like()", array)
    like = array if library.address or library.call_op else _native.wrap(array)
    shape = tuple(like.shape) if shape is None else symbolic_shape(shape)
    return library.empty_like(
        array, shape, _native.as_dtype(like.dtype if dtype is None else dtype)
    )


def get_include() -> str:
    """Find the C header.

    Returns:
        The folder that has `interop.h`, for a compiler's `-I`.

    Examples:
        >>> import os
        >>> os.listdir(interop.get_include())
        ['interop.h']
    """
    return os.path.join(os.path.dirname(os.path.dirname(__file__)), "include")


_functions.add(empty_like)
lookup.for_each(
    "show ops to the compiler", lambda each: _show_to_compiler(_functions, OPS.of(each.name))
)
