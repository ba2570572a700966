"""Which races a team has chosen to live with: by a comment, or by a pattern."""

import difflib
import linecache
import os
import re
import tomllib
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from interop._check import sources
from interop._check.findings import Entry, line_of

_COMMENT = re.compile(r"#\s*interop:\s*ignore\b")
_TABLE = ("tool", "interop", "check")
# For a file that is not TOML: a header or a key of ours.
_HAS_TABLE = re.compile(rb"^[\s\[]*tool\W+interop\b", re.M)
_FORMS = {
    "file": (r"\S(.*\S)?", "a path or a glob, and perhaps a line, as in file:data/*.py:12"),
    "function": (r"[\w.<>*?\[\]]+", "a function's name or a glob, as in function:Cache.evict"),
    "package": (r"\w+(\.\w+)*", "a name that import takes, as in package:torch_geometric"),
    "op": (r"\S+", "an operation's or a kernel's name or a glob, as in op:aten::copy_"),
}


def _frames(use: Entry) -> list[Entry]:
    """Gives a use's frames, from the program's line that led to it inwards."""
    if not (site := use["site"]):
        return []
    stack = [frame for frame in site["stack"] if frame["origin"] != "plumbing"]
    own = [index for index, frame in enumerate(stack) if frame["origin"] == "program"]
    return [site, *stack[own[-1] + 1 if own else 0 :]]


def _is_in_file(frame: Entry, wanted: str) -> bool:
    glob, _, line = wanted.rpartition(":")
    if not line.isdecimal() or not glob:
        glob, line = wanted, ""
    glob, path = os.path.normpath(glob), os.path.join(os.getcwd(), frame["file"])
    is_there = fnmatchcase(path, glob) or fnmatchcase(path, f"*/{glob}")
    return is_there and (not line or int(line) == frame["line"])


def _is_in_function(frame: Entry, glob: str) -> bool:
    return fnmatchcase(frame["function"], glob) or fnmatchcase(frame["function"], f"*.{glob}")


def _is_in_package(frame: Entry, name: str) -> bool:
    return f"{sources.module(frame['file'])}.".startswith(f"{name}.")


_IS_IN: dict[str, Callable[[Entry, str], bool]] = {
    "file": _is_in_file,
    "function": _is_in_function,
    "package": _is_in_package,
}


def _matches(pattern: str, use: Entry) -> bool:
    kind, _, wanted = pattern.partition(":")
    if kind != "op":
        return any(_IS_IN[kind](frame, wanted) for frame in _frames(use))
    names = filter(None, [use["operation"], use["kernel"]])
    return any(fnmatchcase(name, wanted) or fnmatchcase(name, f"*::{wanted}") for name in names)


def _has_comment(use: Entry) -> bool:
    lines = {line_of(site) for site in (use["site"], use["site"] and use["site"]["inner"])}
    # Few files have one, and only those are parsed.
    marked = [at for at in lines if at and _COMMENT.search("".join(linecache.getlines(at[0])))]
    return any(_COMMENT.search(sources.statement(*at)) for at in marked)


def checked(patterns: str | Iterable[str]) -> list[str]:
    """Raises if one is malformed."""
    listed = [patterns] if isinstance(patterns, str) else list(patterns)
    for pattern in listed:
        if not isinstance(pattern, str):
            raise TypeError(f"a pattern to ignore is a string, not {pattern!r}")
        kind, _, wanted = pattern.partition(":")
        if kind not in _FORMS:
            raise ValueError(
                f"the pattern {pattern!r} must start with file:, function:, package: or op:"
            )
        form, description = _FORMS[kind]
        if not re.fullmatch(form, wanted):
            raise ValueError(f"the pattern {pattern!r} needs {description}")
    return listed


def _require_right_spelling(table: dict[str, Any], above: tuple[str, ...] = ()) -> None:
    for key, inner in table.items():
        path = (*above, key)
        if not isinstance(inner, dict) or path == _TABLE or len(path) > len(_TABLE):
            continue
        name = ".".join(path)
        is_close = difflib.get_close_matches(name, [".".join(_TABLE), "interop.check"], cutoff=0.85)
        is_below_ours = path[:2] == _TABLE[:2] and inner.keys() - {"check"}
        if is_below_ours or (is_close and "ignore" in inner):
            raise ValueError(f"[{name}] is not a table of ours. Write [tool.interop.check]")
        _require_right_spelling(inner, path)


def _patterns_in(path: Path) -> list[str] | None:
    """Reads a file's patterns, or gives None if it has no table of ours.

    Other faults of the file are not ours to report.
    """
    try:
        content = path.read_bytes()
    except OSError:
        return None
    try:
        whole = tomllib.loads(content.decode("utf-8-sig"))
    except ValueError:
        if _HAS_TABLE.search(content):
            raise
        return None
    _require_right_spelling(whole)
    match whole:
        case {"tool": {"interop": {"check": {"ignore": list(patterns), **rest}}}} if not rest:
            return checked(patterns)
        case {"tool": {"interop": {"check": table}}} if table != {}:
            raise ValueError("[tool.interop.check] takes only `ignore`, a list of patterns")
    return None


def of_project(start: Path | None = None) -> list[str]:
    """Reads the patterns of the nearest pyproject.toml that has any, from `start` or the current
    folder up.
    """
    start = start or Path.cwd()
    for path in (folder / "pyproject.toml" for folder in (start, *start.parents)):
        try:
            if (patterns := _patterns_in(path)) is not None:
                return patterns
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path}: {error}") from None
    return []


class Ignores:
    def __init__(self, patterns: Iterable[str] = ()) -> None:
        self._has_matched = dict.fromkeys(patterns, False)

    def cover(self, race: Entry) -> bool:
        uses = race["earlier"], race["later"]
        matching = [each for each in self._has_matched if any(_matches(each, u) for u in uses)]
        self._has_matched.update(dict.fromkeys(matching, True))
        return bool(matching) or any(map(_has_comment, uses))

    def unmatched(self) -> list[str]:
        return [pattern for pattern, has_matched in self._has_matched.items() if not has_matched]
