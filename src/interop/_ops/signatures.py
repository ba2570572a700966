"""What the functions of an op's author take."""

from collections.abc import Callable, Sequence
from typing import Any


def parameters_of(function: Callable[..., Any]) -> list[Any]:
    import inspect  # which takes longer than the rest of `import interop`

    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:  # a native function that does not say
        any_ = inspect.Parameter
        return [any_("args", any_.VAR_POSITIONAL), any_("kwargs", any_.VAR_KEYWORD)]


def positional(parameters: Sequence[Any]) -> list[Any]:
    return [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def with_own_keywords(rule: Callable[..., Any], of: Sequence[Any]) -> Any:
    """A rule need not name the body's keywords that it has no use for."""
    parameters = parameters_of(rule)
    names = {each.name for each in parameters}
    given = {each.name for each in of if each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD)}
    if given <= names or any(each.kind == each.VAR_KEYWORD for each in parameters):
        return rule
    return lambda *args, **keywords: rule(*args, **{k: keywords[k] for k in names & set(keywords)})
