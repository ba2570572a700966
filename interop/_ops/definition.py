"""An op's body and rules, which every library's way of calling it shares."""

import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from interop import _native

Keywords = dict[str, Any]
Output = tuple[tuple[int, ...], Any]
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Spec(NamedTuple):
    """What `out` sees of an input. Under torch.compile, its lengths may be symbolic."""

    shape: tuple[int, ...]
    dtype: Any

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:  # a native function that does not say
        any_ = inspect.Parameter
        return [any_("args", any_.VAR_POSITIONAL), any_("kwargs", any_.VAR_KEYWORD)]


def _with_own_keywords(rule: Callable[..., Any], of: Sequence[inspect.Parameter]) -> Any:
    """A rule need not name the body's keywords that it has no use for."""
    parameters = _parameters(rule)
    names = {each.name for each in parameters}
    given = {each.name for each in of if each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD)}
    if given <= names or any(each.kind == each.VAR_KEYWORD for each in parameters):
        return rule
    return lambda *args, **keywords: rule(*args, **{k: keywords[k] for k in names & set(keywords)})


def symbolic_shape(shape: Any) -> tuple[Any, ...]:
    lengths = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
    is_symbolic = [type(length).__name__ in ("SymInt", "_DimExpr") for length in lengths]
    pairs = list(zip(lengths, is_symbolic, strict=True))
    plain = _native.as_shape([1 if symbolic else length for length, symbolic in pairs])
    return tuple(
        length if symbolic else n for (length, symbolic), n in zip(pairs, plain, strict=True)
    )


class Definition:
    def __init__(self, body: Any, out: Any, contiguous: bool, writes: Iterable[str] | None) -> None:
        if not callable(body):
            raise TypeError(f"op() decorates a function, not a {type(body).__name__}")
        self.body, self.contiguous = body, contiguous
        self.name: str = getattr(body, "__name__", type(body).__name__)
        self._parameters = parameters = _parameters(body)
        self._positional = [each.name for each in parameters if each.kind in _POSITIONAL]
        self.defaults = {
            each.name: each.default
            for each in parameters
            if each.kind == each.KEYWORD_ONLY and each.default is not each.empty
        }
        self._out: Any = _with_own_keywords(out, parameters) if out else lambda *_, **__: []
        self._rule: Any = None
        self._rule_arity = 0
        self.writes = (
            None if writes is None else [writes] if isinstance(writes, str) else list(writes)
        )
        for name in self.writes or ():
            if name not in self._positional[1:]:
                raise ValueError(f"writes names {name!r}, which is not an input of {self.name}")
        self.per_library: dict[Any, Any] = {}
        """What an adapter has made for this op."""

    def outputs(
        self, specs: Sequence[Spec], keywords: Keywords, *, symbolic: bool = False
    ) -> tuple[list[Output], bool]:
        """Each output's shape and dtype, and whether the result is that one array itself."""
        answer = self._out(*specs, **keywords)
        as_shape = symbolic_shape if symbolic else _native.as_shape
        try:
            if type(answer) is list or answer is None or answer == ():
                pairs = answer or ()
                return [(as_shape(shape), _native.as_dtype(dtype)) for shape, dtype in pairs], False
            shape, dtype = answer
            return [(as_shape(shape), _native.as_dtype(dtype))], True
        except (TypeError, ValueError) as error:
            raise (TypeError if isinstance(error, TypeError) else ValueError)(
                f"the `out` of op {self.name} must give (shape, dtype), or a list of such pairs, "
                f"but gave {answer!r}: {error}"
            ) from None

    def written(self, outputs: int, inputs: int, can_write: Callable[[int], bool]) -> Sequence[int]:
        """The places of the inputs that the body may change."""
        if self.writes is None:
            return () if outputs else [place for place in range(inputs) if can_write(place)]
        places = [self._positional.index(name) - 1 - outputs for name in self.writes]
        for name, place in zip(self.writes, places, strict=True):
            if not 0 <= place < inputs:
                raise ValueError(f"writes names {name!r}, which is not an input of {self.name}")
            if not can_write(place):
                raise ValueError(
                    f"op {self.name} writes to {name}, which is read-only, broadcast, "
                    "a JAX array, or a tensor that requires grad"
                )
        return places

    def set_rule(self, rule: Callable[..., Any]) -> None:
        if not callable(rule):
            raise TypeError(f"gradient decorates a function, not a {type(rule).__name__}")
        self._rule = _with_own_keywords(rule, self._parameters)
        self._rule_arity = sum(each.kind in _POSITIONAL for each in _parameters(rule))

    def require_rule(self) -> None:
        if not self._rule:
            raise NotImplementedError(
                f"op {self.name} has no gradient. Give it one with @{self.name}.gradient, "
                "or detach its inputs"
            )

    def gradients(self, upstream: Sequence[Any], inputs: Sequence[Any], keywords: Keywords) -> Any:
        """One for each input, or None."""
        self.require_rule()
        if len(upstream) > 1 and self._rule_arity == 1 + len(inputs):
            upstream = [tuple(upstream)]
        answer = self._rule(*upstream, *inputs, **keywords)
        gradients = list(answer) if isinstance(answer, tuple | list) else [answer]
        if len(gradients) != len(inputs):
            raise ValueError(
                f"the gradient of op {self.name} must give one array, or None, for each of its "
                f"{len(inputs)} inputs, but gave {len(gradients)}"
            )
        for place, (gradient, array) in enumerate(zip(gradients, inputs, strict=True)):
            shape = getattr(gradient, "shape", None)
            if gradient is not None and (shape is None or tuple(shape) != tuple(array.shape)):
                gave = f"a {type(gradient).__name__}" if shape is None else f"shape {tuple(shape)}"
                raise ValueError(
                    f"the gradient of op {self.name} gave {gave} for input {place}, "
                    f"which has shape {tuple(array.shape)}"
                )
        return gradients
