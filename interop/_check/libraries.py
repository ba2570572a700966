"""Tells the engine what the driver's calls do not show: blocks inside pools, and hand-overs."""

import functools
import threading
import weakref
from types import ModuleType
from typing import Any

from interop._check import _engine, torch
from interop._runtime.imports import when_imported
from interop.adapters import exports

_leases: dict[int, tuple[object, _engine.Lease]] = {}


def _enter_on_every_thread(hook: Any) -> None:
    """CuPy's hooks belong to a thread."""
    hook.__enter__()
    if any(not other.daemon for other in set(threading.enumerate()) - {threading.current_thread()}):
        _engine.note_unseen("CuPy's blocks on threads that were running when it was imported")
    thread: Any = threading.Thread
    bootstrap = thread._bootstrap_inner

    def bootstrap_with_hook(self: threading.Thread) -> None:
        hook.__enter__()
        bootstrap(self)

    thread._bootstrap_inner = bootstrap_with_hook


def _meet_cupy(cupy: ModuleType) -> None:
    current_stream, allocated, freed = (
        cupy.cuda.get_current_stream,
        _engine.allocated,
        _engine.freed,
    )

    def after_malloc(_hook: Any, *, mem_ptr: int, mem_size: int, **_: int) -> None:
        if mem_ptr:
            allocated(mem_ptr, mem_size, "cupy", current_stream().ptr)

    def before_free(_hook: Any, *, mem_ptr: int, **_: int) -> None:
        freed(mem_ptr, "cupy")

    members = {
        "name": "interop",
        "malloc_postprocess": after_malloc,
        "free_preprocess": before_free,
    }
    hook = type("Hook", (cupy.cuda.MemoryHook,), members)()
    try:
        _enter_on_every_thread(hook)
    except AttributeError as error:
        _engine.note_unseen(f"CuPy's blocks on other threads: {error}")


def _note_hand_over(export: exports.Export, result: Any) -> Any:
    if exports.is_on_gpu(export):
        start, size = exports.span(export)
        if export.producer == "jax" and (lease := _engine.lease(start, size, "jax")):
            lease.attach(result)
            key = id(export.array)
            _leases[key] = weakref.ref(export.array, functools.partial(_leases.pop, key)), lease
        _engine.handed_over(start, size, export.producer, export.protocol, export.consumer)
    return result


def watch() -> None:
    when_imported("torch", torch.watch)
    when_imported("cupy", _meet_cupy)
    for package, what in (
        ("jax", "the blocks in JAX's pool, except those of arrays that it handed over"),
        ("rmm", "the blocks in RMM's pool resources"),
    ):
        when_imported(package, lambda _, what=what: _engine.note_unseen(what))  # type: ignore[misc]
    exports.listen(_note_hand_over)
