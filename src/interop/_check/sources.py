"""Names a line of the program, and fetches its text."""

import ast
import functools
import linecache
import os
from pathlib import Path

from interop._check.findings import Entry
from interop._util.shell import running_shell

_INSTALLED = ("/site-packages/", "/dist-packages/")


def within_installed(file: str) -> str | None:
    """Gives a file's path from the folder of installed packages, if it is in one."""
    return next((file.rpartition(each)[2] for each in _INSTALLED if each in file), None)


def module(file: str) -> str:
    """The name under which it is imported."""
    if installed := within_installed(file):
        return installed.removesuffix(".py").replace("/", ".")
    names = [Path(file).stem]
    for folder in Path(file).parents:
        if not os.path.exists(folder / "__init__.py"):
            break
        names.insert(0, folder.name)
    return ".".join(names)


def where(frame: Entry | None) -> str:
    if not frame:
        return "an unknown line"
    file, shell = frame["file"], running_shell()
    if cell := shell and shell.compile.format_code_name(file):
        return f"{cell[1]}:{frame['line']}"
    name = within_installed(file) or file.removeprefix(os.path.join(os.getcwd(), ""))
    return f"{name}:{frame['line']}"


def text(frame: Entry | None) -> str:
    line = linecache.getline(frame["file"], frame["line"]).strip() if frame else ""
    return line if len(line) <= 100 else line[:97] + "..."


@functools.lru_cache(32)
def _simple_statements(source: str) -> list[range]:
    try:
        nodes = ast.walk(ast.parse(source))
    except SyntaxError:  # it has been edited since it ran
        return []
    simple = [node for node in nodes if isinstance(node, ast.stmt) and not hasattr(node, "body")]
    return [range(node.lineno, (node.end_lineno or node.lineno) + 1) for node in simple]


def statement(file: str, line: int) -> str:
    """Gives all the lines of the statement that has this line."""
    lines = linecache.getlines(file)
    span = next((each for each in _simple_statements("".join(lines)) if line in each), [line])
    return "".join(lines[span[0] - 1 : span[-1]])
