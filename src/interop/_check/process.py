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
from collections.abc import Iterator
from pathlib import Path

from interop import _native
from interop._check import _engine, libraries, origins, threads
from interop._check.hooks import CHECK

FOLDER = "INTEROP_CHECK"
"""The variable that has the folder in which each process keeps its journal."""

_IN_WHEELS = ("nvidia/cu13/lib/libcupti.so.13", "nvidia/cuda_cupti/lib/libcupti.so.12")
_CUDA_13 = rb"lib(cudart|nvrtc)\.so\.13"
_IN_TOOLKITS = ("lib64", "extras/CUPTI/lib64")

folder: str | None = None
"""Set while this process is being watched."""
_undo = contextlib.ExitStack()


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


def _subscribe(journals: str, is_late: bool) -> None:
    reasons, main_globals = [], id(vars(sys.modules["__main__"]))
    kineto = next((each.kineto for each in CHECK.in_use() if each.kineto), "")
    for path in _cupti_paths():
        try:
            prefixes = origins.by_prefix()
            return _engine.start(path, kineto, journals, prefixes, main_globals, is_late)
        except RuntimeError as error:
            reasons.append(f"{path}: {error}")
    if not reasons:
        raise CannotCheckError(
            "CUPTI, which shows the program's GPU work, is not installed. In interop's checkout, "
            "run: pip install '.[check]' (check-cu12 for CUDA 12), or set INTEROP_CUPTI to its path"
        )
    is_taken = "a profiler" in reasons[0]  # the later ones may have met the first
    remedy = "Run without the profiler" if is_taken else "It needs an NVIDIA driver at least as new"
    raise CannotCheckError(f"CUPTI cannot be used ({'; '.join(reasons)}). {remedy}")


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
    """`is_late` if the program may have used the GPU already."""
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
    _engine.stop_callbacks()
    _undo.close()


def require_cupti() -> None:
    """For a command to fail before its program runs."""
    if not folder:
        _subscribe("", False)
        _engine.stop()
        _engine.stop_callbacks()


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
    """For each Python process below `interop check`."""
    if not (journals := os.environ.get(FOLDER)):
        return
    try:
        start(journals)
    except CannotCheckError as error:
        what = f"a process in which {error}"
        entry = {"count": 1, "kind": "unseen", "what": what, "is_fault": True}
        with contextlib.suppress(OSError), open(f"{journals}/{os.getpid()}-none", "w") as journal:
            print(json.dumps(entry), file=journal)
