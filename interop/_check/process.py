"""Starts the checker in this process, before any library and without starting CUDA."""

import atexit
import contextlib
import json
import os
import site
import sys
import sysconfig
import tempfile
from collections.abc import Iterator

from interop import _native
from interop._check import _engine, libraries

FOLDER = "INTEROP_CHECK"
"""The variable that has the folder in which each process keeps its journal."""

_IN_WHEELS = ("nvidia/cu13/lib/libcupti.so.13", "nvidia/cuda_cupti/lib/libcupti.so.12")
_IN_TOOLKITS = ("lib64", "extras/CUPTI/lib64")

folder: str | None = None
"""Set once this process is being watched."""


class CannotCheckError(RuntimeError):
    pass


def _cupti_paths() -> Iterator[str]:
    """The wheels come first, so that torch finds the one that it was built with already loaded."""
    if chosen := os.environ.get("INTEROP_CUPTI"):
        yield chosen
        return
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    paths = [os.path.join(entry, path) for path in _IN_WHEELS for entry in sys.path]
    paths += [os.path.join(toolkit, path, "libcupti.so") for path in _IN_TOOLKITS]
    paths += [os.path.join(sys.prefix, "lib", f"libcupti.so.{major}") for major in (13, 12)]
    yield from dict.fromkeys(filter(os.path.exists, paths))


def _library_folders() -> list[str]:
    """Findings name the program's line, which is the innermost that is in none of these."""
    folders = [
        *site.getsitepackages(),
        site.getusersitepackages(),
        os.path.dirname(_native.__file__),
    ]
    folders += [sysconfig.get_path("stdlib"), sysconfig.get_path("scripts")]
    folders += [entry for entry in sys.path if entry.endswith(("site-packages", "dist-packages"))]
    folders += filter(None, [os.environ.get("TORCHINDUCTOR_CACHE_DIR")])
    generated = [
        os.path.join(tempfile.gettempdir(), "torchinductor_"),
        "<frozen ",
        "<eval_with_key",
    ]
    return [os.path.join(path, "") for path in folders] + generated


def _subscribe(journals: str) -> None:
    reasons = []
    for path in _cupti_paths():
        try:
            return _engine.start(path, journals, _library_folders())
        except RuntimeError as error:
            reasons.append(f"{path}: {error}")
    if not reasons:
        raise CannotCheckError(
            "CUPTI, which shows the program's GPU work, is not installed. In interop's checkout, "
            "run: pip install '.[check]' (check-cu12 for CUDA 12), or set INTEROP_CUPTI to its path"
        )
    is_taken = any("a profiler" in reason for reason in reasons)
    remedy = "Run without the profiler" if is_taken else "It needs an NVIDIA driver at least as new"
    raise CannotCheckError(f"CUPTI cannot be used ({'; '.join(reasons)}). {remedy}")


def flush() -> None:
    if not _engine.is_still_subscribed():
        _engine.note_unseen("the work after a profiler in the program took CUPTI over")
    _engine.flush()


def _finish(pid: int) -> None:
    flush() if pid == os.getpid() else _engine.flush()
    _engine.stop()


def start(journals: str) -> None:
    global folder
    _subscribe(journals)
    folder = journals
    _native.set_observer(_engine.interop_observer())
    libraries.watch()
    atexit.register(_finish, os.getpid())


def start_if_asked() -> None:
    """For each Python process below `interop check`."""
    if not (journals := os.environ.get(FOLDER)):
        return
    try:
        start(journals)
    except CannotCheckError as error:
        entry = {"count": 1, "kind": "unseen", "what": f"a process in which {error}"}
        with contextlib.suppress(OSError), open(f"{journals}/{os.getpid()}-none", "w") as journal:
            print(json.dumps(entry), file=journal)
