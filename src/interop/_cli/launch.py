"""How `interop run` and `interop check` start a program, and reach every Python process in it."""

import os
import shutil
import sys
import sysconfig
from collections.abc import Sequence

_STARTUP = os.path.join(os.path.dirname(__file__), "startup")


def environment(**variables: str) -> dict[str, str]:
    env = os.environ | variables
    # An empty entry is the current folder, but an empty variable has no entries.
    paths = env["PYTHONPATH"].split(os.pathsep) if env.get("PYTHONPATH") else []
    env["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([_STARTUP, *paths]))
    return env


def _is_for_python(word: str) -> bool:
    if word.startswith("-") or word.endswith((".py", ".pyc", ".pyz")):
        return True
    if not os.path.isfile(word):
        return os.path.exists(os.path.join(word, "__main__.py"))
    if not os.access(word, os.X_OK):
        return True
    with open(word, "rb") as file:
        first = file.readline(200)
    return not first.startswith((b"#!", b"\x7fELF")) or (b"python" in first and b"#!" in first[:2])


def command_line(words: Sequence[str]) -> list[str]:
    """Makes the command for a script, Python's options such as -m, or a program like torchrun."""
    if _is_for_python(words[0]):
        return [sys.executable, *words]
    # This environment's commands, even if it has not been activated.
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
    if os.path.isfile(words[0]):
        return [os.path.abspath(words[0]), *words[1:]]
    if found := shutil.which(words[0], path=path):
        return [found, *words[1:]]
    raise FileNotFoundError(f"{words[0]!r} is neither a script nor a command on PATH")
