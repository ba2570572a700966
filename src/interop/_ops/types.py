"""What a type checker knows of an op. Nothing imports this at run time.

Python's types cannot take any number of arguments off the front of a signature, so each count has
an overload. What is left of the body's signature is then the op's keywords.
"""

from collections.abc import Callable, Iterable
from typing import Any, Concatenate, Literal, ParamSpec, Protocol, TypedDict, TypeVar, overload

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)
Rule = TypeVar("Rule", bound=Callable[..., Any])


class _Array(Protocol):
    @property
    def shape(self) -> Any: ...


A = TypeVar("A", bound=_Array)


class Like:
    """Stands for the result of an op with one output: an array of the first input's type."""


class Keyed(TypedDict, total=False):
    contiguous: bool
    writes: Iterable[str] | None
    pure: bool
    name: str | None
    order: Literal["C", "K"]
    batched: bool
    autocast: Literal["low", "float32"] | None


# fmt: off
class Op(Protocol[P, R_co]):
    """What op() makes of a body."""

    @overload
    def __call__(
        self: "Op[P, Like]", a: A | list[A], /,
        *_: P.args, **k: P.kwargs) -> A: ...
    @overload
    def __call__(
        self: "Op[P, Like]", a: A | list[A], b: Any, /,
        *_: P.args, **k: P.kwargs) -> A: ...
    @overload
    def __call__(
        self: "Op[P, Like]", a: A | list[A], b: Any, c: Any, /,
        *_: P.args, **k: P.kwargs) -> A: ...
    @overload
    def __call__(
        self: "Op[P, Like]", a: A | list[A], b: Any, c: Any, d: Any, /,
        *_: P.args, **k: P.kwargs) -> A: ...
    @overload
    def __call__(
        self: "Op[P, Like]", a: A | list[A], b: Any, c: Any, d: Any, e: Any, /,
        *_: P.args, **k: P.kwargs) -> A: ...
    @overload
    def __call__(
        self, a: Any, /, *_: P.args, **k: P.kwargs) -> R_co: ...
    @overload
    def __call__(
        self, a: Any, b: Any, /, *_: P.args, **k: P.kwargs) -> R_co: ...
    @overload
    def __call__(
        self, a: Any, b: Any, c: Any, /, *_: P.args, **k: P.kwargs) -> R_co: ...
    @overload
    def __call__(
        self, a: Any, b: Any, c: Any, d: Any, /, *_: P.args, **k: P.kwargs) -> R_co: ...
    @overload
    def __call__(
        self, a: Any, b: Any, c: Any, d: Any, e: Any, /, *_: P.args, **k: P.kwargs) -> R_co: ...
    @overload
    def __call__(
        self, a: Any, b: Any, c: Any, d: Any, e: Any, f: Any, /, *_: Any, **k: Any) -> Any: ...

    @overload
    def gradient(self, rule: Rule, *, needs: Iterable[str] | None = None) -> Rule: ...
    @overload
    def gradient(self, *, needs: Iterable[str]) -> Callable[[Rule], Rule]: ...

    def torch_op(self, *inputs: Any, **keywords: Any) -> Any:
        """The torch.library operator that such a call becomes under torch.compile."""


class Decorator(Protocol[R_co]):
    @overload
    def __call__(
        self, body: Callable[Concatenate[Any, Any, Any, Any, Any, Any, Any, Any, Any, P], Any]
    ) -> Op[P, R_co]: ...
    @overload
    def __call__(
        self, body: Callable[Concatenate[Any, Any, Any, Any, Any, Any, Any, Any, P], Any]
    ) -> Op[P, R_co]: ...
    @overload
    def __call__(
        self, body: Callable[Concatenate[Any, Any, Any, Any, Any, Any, Any, P], Any]
    ) -> Op[P, R_co]: ...
    @overload
    def __call__(
        self, body: Callable[Concatenate[Any, Any, Any, Any, Any, Any, P], Any]
    ) -> Op[P, R_co]: ...
    @overload
    def __call__(
        self, body: Callable[Concatenate[Any, Any, Any, Any, Any, P], Any]
    ) -> Op[P, R_co]: ...
    @overload
    def __call__(
        self, body: Callable[Concatenate[Any, Any, Any, Any, P], Any]
    ) -> Op[P, R_co]: ...
    @overload
    def __call__(
        self, body: Callable[Concatenate[Any, Any, Any, P], Any]
    ) -> Op[P, R_co]: ...
    @overload
    def __call__(
        self, body: Callable[Concatenate[Any, Any, P], Any]
    ) -> Op[P, R_co]: ...
# fmt: on


class OneOutput(Decorator[Like], Protocol):
    """A class of its own, so that an `out` without types gives Any, and not a guess."""
