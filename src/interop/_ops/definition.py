"""An op's body and rules, which every library's way of calling it shares."""

import collections
import functools
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from interop import _native
from interop._ops import groups, signatures
from interop._ops.groups import Keywords as Keywords
from interop._ops.rule import Rule

Output = tuple[tuple[int, ...], Any]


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


def symbolic_shape(shape: Any) -> tuple[Any, ...]:
    lengths = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
    is_symbolic = [type(length).__name__ in ("SymInt", "_DimExpr") for length in lengths]
    pairs = list(zip(lengths, is_symbolic, strict=True))
    plain = _native.as_shape([1 if symbolic else length for length, symbolic in pairs])
    return tuple(
        length if symbolic else n for (length, symbolic), n in zip(pairs, plain, strict=True)
    )


class Options(NamedTuple):
    """The arguments of op()."""

    out: Callable[..., Any] | None
    contiguous: bool = True
    writes: Iterable[str] | None = None
    pure: bool = False
    name: str | None = None
    order: str = "C"
    batched: bool = False
    autocast: str | None = None


definitions: "weakref.WeakSet[Definition]" = weakref.WeakSet()
_made: collections.Counter[str] = collections.Counter()


class Definition:
    def __init__(self, body: Any, options: Options) -> None:
        if not callable(body):
            raise TypeError(f"op() decorates a function, not a {type(body).__name__}")
        out, writes, name = options.out, options.writes, options.name
        self._body, self.contiguous, self.pure = body, options.contiguous, options.pure
        self.keeps_order, self.batched = options.order == "K", options.batched
        self.autocast = options.autocast
        self.name: str = getattr(body, "__name__", type(body).__name__)
        home = getattr(body, "__module__", None), getattr(body, "__qualname__", self.name)
        self.full_name, self.is_named = name or ".".join(filter(None, home)), bool(name)
        _made[self.full_name] += 1
        self.number = _made[self.full_name]
        """Among the ops of that full name, from 1."""
        self._parameters = parameters = signatures.parameters_of(body)
        self._positional = [each.name for each in signatures.positional(parameters)]
        self.defaults = {
            each.name: each.default
            for each in parameters
            if each.kind == each.KEYWORD_ONLY and each.default is not each.empty
        }
        self._out: Any = (
            signatures.with_own_keywords(out, parameters) if out else lambda *_, **__: []
        )
        self._rule: Rule | None = None
        self.writes = (
            None if writes is None else [writes] if isinstance(writes, str) else list(writes)
        )
        for written in self.writes or ():
            if written not in self._positional[1:]:
                raise ValueError(f"writes names {written!r}, which is not an input of {self.name}")
        self.per_library: dict[Any, Any] = {}
        """What an adapter has made for this op."""
        definitions.add(self)

    def body_for(self, outputs: int, keywords: Keywords) -> Callable[..., Any]:
        """Gives the body as a function of the flat inputs."""
        if groups.KEYWORD in keywords:
            return functools.partial(groups.call_restored, self._body, outputs)
        return self._body

    def outputs(
        self, specs: Sequence[Spec], keywords: Keywords, *, symbolic: bool = False
    ) -> tuple[list[Output], bool]:
        """Gives each output's shape and dtype, and whether the result is that one array itself."""
        specs, keywords = groups.restored(specs, keywords)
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

    def written(
        self, outputs: int, inputs: int, keywords: Keywords, can_write: Callable[[int], bool]
    ) -> Sequence[int]:
        """The places of the inputs that the body may change."""
        if self.writes is None:
            return () if outputs else [place for place in range(inputs) if can_write(place)]
        outline, written = groups.outline(inputs, keywords), []
        for name in self.writes:
            if (at := self._positional.index(name) - 1 - outputs) < 0:
                raise ValueError(f"writes names {name!r}, which is not an input of {self.name}")
            places = groups.places_in(outline[at]) if at < len(outline) else []
            if not all(map(can_write, places)):
                raise ValueError(
                    f"op {self.name} writes to {name}, which is read-only, broadcast, "
                    "a JAX array, or a tensor that requires grad"
                )
            written += places
        return written

    def set_rule(self, rule: Callable[..., Any], needs: Iterable[str] | None) -> None:
        self._rule = Rule(self.name, self._parameters, rule, needs)

    @property
    def rule(self) -> Rule:
        if not self._rule:
            raise NotImplementedError(
                f"op {self.name} has no gradient. Give it one with @{self.name}.gradient, "
                "or detach its inputs"
            )
        return self._rule

    def needed(self, outputs: int, inputs: int, keywords: Keywords) -> Sequence[int]:
        """Says what to keep for the gradient, as Rule.needed() does.

        The inputs are kept for a rule that is yet to be given.
        """
        if self._rule:
            return self._rule.needed(outputs, inputs, keywords)
        return range(outputs, outputs + inputs)
