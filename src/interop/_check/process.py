"""Starts and stops the checker in this process. Neither imports a library or starts CUDA."""

import atexit
import contextlib
import functools
import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

from interop import _native
from interop._check import _engine, libraries, origins, threads
from interop._check.errors import CannotCheckError
from interop._check.hooks import CHECK

FOLDER = "INTEROP_CHECK"
"""The variable that has the folder in which each process keeps its journal."""

CUPTI = "INTEROP_CUPTI"
"""The variable that names CUPTI's library. A check sets it for its children."""

_CUDA_13 = rb"lib(cudart|nvrtc)\.so\.13"

folder: str | None = None
"""Set while this process is being watched."""
_undo = contextlib.ExitStack()


def cupti_path() -> str:
    if chosen := os.environ.get(CUPTI):
        return chosen
    from cuda import pathfinder

    try:
        return str(pathfinder.load_nvidia_dynamic_lib("cupti").abs_path)
    except pathfinder.DynamicLibNotFoundError:
        raise CannotCheckError(
            "CUPTI, which shows the program's GPU work, is not installed. In interop's checkout, "
            f"run: pip install '.[check]' (check-cu12 for CUDA 12), or set {CUPTI} to its path"
        ) from None


def variables_for_children(journals: str) -> dict[str, str]:
    """Gives the environment variables that have child processes checked.

    They are given CUPTI, since the search for it can start a Python, which would search too.
    """
    return {FOLDER: journals, CUPTI: cupti_path()}


def _subscribe(journals: str, is_late: bool) -> None:
    path, main_globals = cupti_path(), id(vars(sys.modules["__main__"]))
    kineto = next((hooks.kineto for hooks in CHECK.in_use() if hooks.kineto), "")
    try:
        _engine.start(path, kineto, journals, origins.by_prefix(), main_globals, is_late)
    except RuntimeError as error:
        is_taken = "a profiler" in str(error)
        remedy = "Run without the profiler" if is_taken else "It needs a driver at least as new"
        raise CannotCheckError(f"CUPTI cannot be used ({path}: {error}). {remedy}") from None


def flush() -> None:
    if not _engine.is_still_subscribed():
        _engine.note_fault("the work after a profiler in the program took CUPTI over")
    if _engine.is_for_cuda_12() and re.search(_CUDA_13, Path("/proc/self/maps").read_bytes()):
        _engine.note_fault(
            "the waits of CUDA 13's libraries, so a finding may be false. This CUPTI is for "
            "CUDA 12: install the `check` extra in place of `check-cu12`"
        )
    _engine.flush()


def _finish(pid: int) -> None:
    flush() if pid == os.getpid() else _engine.flush()
    _engine.stop()


def start(journals: str, is_late: bool = False) -> None:
    """Starts checking this process.

    `is_late` says that the program may have used the GPU already.
    """
    global folder
    _subscribe(journals, is_late)
    folder = journals
    _native.set_observer(_engine.interop_observer())
    threads.watch(_undo)
    libraries.watch(_undo)
    atexit.register(_finish, os.getpid())


def stop() -> None:
    """Gives the libraries their own functions back, and leaves CUPTI free for a profiler."""
    global folder
    folder = None
    atexit.unregister(_finish)
    _native.set_observer(0)
    _engine.stop()
    _engine.offer_cupti()
    _undo.close()


def require_cupti() -> None:
    """Raises if there is no CUPTI, so that a command fails before its program runs."""
    if not folder:
        _subscribe("", False)
        _engine.stop()
        _engine.offer_cupti()


def _remove(path: str, pid: int) -> None:
    if pid == os.getpid():  # and not a forked child
        shutil.rmtree(path, ignore_errors=True)


def start_in_own_folder(is_late: bool = False) -> None:
    """The journals go when it stops, or at exit."""
    journals = tempfile.mkdtemp(prefix="interop-check-")
    remove = functools.partial(_remove, journals, os.getpid())
    atexit.register(remove)
    _undo.callback(atexit.unregister, remove)
    _undo.callback(remove)
    try:
        start(journals, is_late)
    except CannotCheckError:
        _undo.close()
        raise


def start_if_asked() -> None:
    """Starts checking a Python process that is below `interop check`."""
    if not (journals := os.environ.get(FOLDER)):
        return
    try:
        start(journals)
    except CannotCheckError as error:
        what = f"a process in which {error}"
        entry = {"count": 1, "kind": "unseen", "what": what, "is_fault": True}
        with contextlib.suppress(OSError), open(f"{journals}/{os.getpid()}-none", "w") as journal:
            print(json.dumps(entry), file=journal)
