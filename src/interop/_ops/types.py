"""What a type checker knows of an op's result. Nothing imports this at run time."""

from collections.abc import Callable, Iterable
from typing import Any, Literal, Protocol, TypedDict, TypeVar, overload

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


class Op(Protocol[R_co]):
    """What op() makes of a body."""

    @overload
    def __call__(self: "Op[Like]", first: A | list[A], /, *inputs: Any, **keywords: Any) -> A: ...
    @overload
    def __call__(self, first: Any, /, *inputs: Any, **keywords: Any) -> R_co: ...

    @overload
    def gradient(self, rule: Rule, *, needs: Iterable[str] | None = None) -> Rule: ...
    @overload
    def gradient(self, *, needs: Iterable[str]) -> Callable[[Rule], Rule]: ...

    def torch_op(self, *inputs: Any, **keywords: Any) -> Any:
        """The torch.library operator that such a call becomes under torch.compile."""


class Decorator(Protocol[R_co]):
    def __call__(self, body: Callable[..., Any]) -> Op[R_co]: ...


class OneOutput(Decorator[Like], Protocol):
    """A class of its own, so that an `out` without types gives Any, and not a guess."""
