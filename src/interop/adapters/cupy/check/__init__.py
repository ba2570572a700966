"""Tells the checker of the blocks in CuPy's pools, and of its kernels."""

import functools
import threading
from contextlib import ExitStack
from typing import Any

import cupy

from interop._check import _engine
from interop._check.hooks import CheckHooks
from interop._check.notes import or_note
from interop._util.imports import when_imported
from interop._util.patching import replace
from interop.adapters.cupy.check import kernels


class _Hook(cupy.cuda.MemoryHook):
    """Tells the checker of CuPy's allocations.

    CuPy's hooks belong to a thread, and only that thread can leave one.
    """

    name = "interop"

    def __init__(self) -> None:
        self._this_thread = threading.local()
        # CuPy frees its last arrays after Python has emptied the modules.
        self._allocated, self._found, self._freed = _engine.allocated, _engine.found, _engine.freed
        self._current_stream = cupy.cuda.get_current_stream

    def enter(self) -> None:
        if not hasattr(self._this_thread, "has_entered"):
            self._this_thread.has_entered = True
            self.__enter__()

    def leave(self) -> None:
        if vars(self._this_thread).pop("has_entered", False):
            self.__exit__(None, None, None)

    def malloc_postprocess(self, *, mem_ptr: int, mem_size: int, **_: int) -> None:
        if mem_ptr:
            self._allocated(mem_ptr, mem_size, "cupy", self._current_stream().ptr)

    def free_preprocess(self, *, mem_ptr: int, mem_size: int, **_: int) -> None:
        self._found(mem_ptr, mem_size, "cupy")
        self._freed(mem_ptr, "cupy")


_hook = _Hook()


def _enter_on_every_thread(undo: ExitStack) -> None:
    """Has each new thread enter our hook.

    One that was there before, or that Python does not start, enters at its first allocation.
    """
    thread: Any = threading.Thread
    bootstrap, allocate = thread._bootstrap_inner, cupy.cuda.get_allocator()

    def enter_and_bootstrap(self: threading.Thread) -> None:
        _hook.enter()
        bootstrap(self)

    @functools.wraps(allocate)
    def enter_and_allocate(size: int) -> Any:
        _hook.enter()
        return allocate(size)

    def restore_allocator() -> None:
        if cupy.cuda.get_allocator() is enter_and_allocate:
            cupy.cuda.set_allocator(allocate)

    replace(undo, thread, "_bootstrap_inner", enter_and_bootstrap)
    if isinstance(pool := getattr(allocate, "__self__", None), cupy.cuda.MemoryPool):
        vars(enter_and_allocate)["__self__"] = pool  # programs find the pool by it
        cupy.cuda.set_allocator(enter_and_allocate)
        undo.callback(restore_allocator)


def _watch_pinned_blocks(undo: ExitStack) -> None:
    allocate = cupy.cuda.alloc_pinned_memory

    @functools.wraps(allocate)
    def allocate_and_note(size: int) -> Any:
        memory = allocate(size)
        _engine.allocated(memory.ptr, size, "CuPy's pinned pool", 0)
        return memory

    replace(undo, cupy.cuda, "alloc_pinned_memory", allocate_and_note)


def _watch_fft(module: Any) -> None:
    with or_note("the work areas of CuPy's FFT plans"):
        _engine.watch_fft_workspaces(module.__file__)


def watch(undo: ExitStack) -> None:
    _hook.enter()
    undo.callback(_hook.leave)
    with or_note("CuPy's blocks on other threads"):
        _enter_on_every_thread(undo)
    with or_note("what CuPy's kernels read and write"):
        kernels.watch(undo)
    with or_note("CuPy's pinned blocks"):
        _watch_pinned_blocks(undo)
    when_imported("cupy.cuda.cufft", _watch_fft, undo)


HOOKS = CheckHooks(watch)
