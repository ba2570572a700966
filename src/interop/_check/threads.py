"""Tells the engine which line gave each thread its work, in case it runs none of the program's."""

import functools
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from interop._check import _engine
from interop._util.imports import when_imported
from interop._util.patching import replace


def _follow_starts(undo: ExitStack) -> None:
    cls: Any = threading.Thread
    start, bootstrap = cls.start, cls._bootstrap_inner
    lines: dict[int, _engine.Line] = {}

    @functools.wraps(start)
    def note_and_start(thread: threading.Thread) -> None:
        lines[id(thread)] = _engine.Line()
        try:
            start(thread)  # which returns once the thread is past our part of its start
        finally:
            lines.pop(id(thread), None)

    def adopt_and_bootstrap(thread: threading.Thread) -> None:
        if line := lines.get(id(thread)):
            line.give_work()
        bootstrap(thread)

    replace(undo, cls, "start", note_and_start)
    replace(undo, cls, "_bootstrap_inner", adopt_and_bootstrap)


def _run_for(line: _engine.Line, task: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    line.give_work()
    return task(*args, **kwargs)


def _follow_tasks(undo: ExitStack, module: Any) -> None:
    submit = module.ThreadPoolExecutor.submit

    @functools.wraps(submit)
    def note_and_submit(pool: Any, task: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if type(pool).__name__ == "InterpreterPoolExecutor":  # which pickles its tasks
            return submit(pool, task, *args, **kwargs)
        return submit(pool, _run_for, _engine.Line(), task, *args, **kwargs)

    replace(undo, module.ThreadPoolExecutor, "submit", note_and_submit)


def _blocks_traps(thread: threading.Thread) -> bool:
    with suppress(OSError, IndexError):  # it has ended
        status = Path(f"/proc/self/task/{thread.native_id}/status").read_bytes()
        return bool(int(status.partition(b"SigBlk:")[2].split()[0], 16) >> signal.SIGSEGV - 1 & 1)
    return False


def watch(undo: ExitStack) -> None:
    _follow_starts(undo)
    when_imported("concurrent.futures.thread", functools.partial(_follow_tasks, undo), undo)
    # A trap would kill such a thread. From now on, none can begin to block the signal.
    if any(map(_blocks_traps, threading.enumerate())):
        _engine.spare_neighbours()
