"""A MkDocs hook that replaces each `::: name` line with that object's signature and docstring."""

import ast
import inspect
import pkgutil
import re
from collections.abc import Iterator
from typing import Any

import interop

_PROTOCOLS = ("__dlpack__", "__cuda_array_interface__", "__cuda_stream__")


def _without_annotations(arguments: str) -> str:
    function: Any = ast.parse(f"def _{arguments}: ...").body[0]
    for argument in (*function.args.args, *function.args.kwonlyargs):
        argument.annotation = None
    return re.sub(r"^self(, |$)", "", ast.unparse(function.args))


def _parts(thing: Any) -> tuple[str, str]:
    """Its arguments in brackets, if it is a function, and its text."""
    text = inspect.cleandoc(thing.__doc__ or "")
    if inspect.isfunction(thing):
        return f"({_without_annotations(str(inspect.signature(thing)))})", text
    # A native function's docstring starts with its signature.
    if native := re.match(r"(\w*)(\(.*\)) -> .*\n*", text):
        arguments = f"({_without_annotations(native[2])})" if native[1] else ""
        return arguments, text[native.end() :]
    return "", text


def _members(cls: type) -> Iterator[tuple[str, Any]]:
    shown_elsewhere = () if cls is interop.MemoryResource else interop.MemoryResource.__mro__
    for base in cls.__mro__:
        if base.__module__.startswith("interop") and base not in shown_elsewhere:
            for name, member in vars(base).items():
                described = callable(member) or isinstance(member, property)
                if described and (not name.startswith("_") or name in _PROTOCOLS):
                    yield name, member


def _entry(line: re.Match[str]) -> str:
    thing = pkgutil.resolve_name(line[1])
    arguments, text = _parts(thing)
    rows = []
    if inspect.isclass(thing) and not issubclass(thing, BaseException):
        arguments = _parts(thing.__init__)[0] if thing is not interop.SharedHandle else ""
        for name, member in _members(thing):
            call, meaning = _parts(member)
            rows.append(f"- `{name}{call}`{': ' if meaning else ''}{' '.join(meaning.split())}")
    return "\n".join(
        [f"### `{line[1].removeprefix('interop.')}{arguments}`", "", text, "", *rows, ""]
    )


def on_page_markdown(markdown: str, **_: object) -> str:
    return re.sub(r"^::: (\S+)$", _entry, markdown, flags=re.MULTILINE)
