"""Inputs that are None, or lists of arrays.

The libraries see only a flat row of arrays, and one more keyword, which says how the author's
functions get them: `[0,null,[1,2]]` is an array, None, and a list of two. Exported models keep it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

Keywords = dict[str, Any]
KEYWORD = "interop_inputs"


def _spelled(given: Any, flat: list[Any]) -> str:
    if isinstance(given, list | tuple):
        return f"[{','.join([_spelled(each, flat) for each in given])}]"
    if given is None:
        return "null"
    flat.append(given)
    return str(len(flat) - 1)


def flattened(inputs: Sequence[Any], keywords: Keywords) -> tuple[list[Any], Keywords]:
    flat: list[Any] = []
    text = _spelled(inputs, flat)
    is_flat = text.count("[") == 1 and "null" not in text
    return flat, keywords if is_flat else keywords | {KEYWORD: text}


@functools.lru_cache(256)
def _parsed(text: str) -> Any:
    import json

    return json.loads(text)


def outline(count: int, keywords: Keywords) -> Sequence[Any]:
    """Gives for each of the author's inputs its place among the `count` arrays, None, or a list."""
    return _parsed(keywords[KEYWORD]) if KEYWORD in keywords else range(count)


def places_in(group: Any) -> list[int]:
    if type(group) is list:
        return [place for each in group for place in places_in(each)]
    return [] if group is None else [group]


def _filled(group: Any, flat: Sequence[Any]) -> Any:
    if type(group) is list:
        return [_filled(each, flat) for each in group]
    return None if group is None else flat[group]


def restored(flat: Sequence[Any], keywords: Keywords) -> tuple[Sequence[Any], Keywords]:
    if KEYWORD not in keywords:
        return flat, keywords
    keywords = keywords.copy()
    return _filled(_parsed(keywords.pop(KEYWORD)), flat), keywords


def call_restored(body: Callable[..., Any], outputs: int, /, *given: Any, **keywords: Any) -> Any:
    inputs, keywords = restored(given[1 + outputs :], keywords)
    return body(*given[: 1 + outputs], *inputs, **keywords)
