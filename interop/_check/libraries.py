"""Tells the engine what the driver's calls do not show: blocks inside pools, and hand-overs."""

import functools
import os
import re
import threading
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from interop._check import _engine
from interop._runtime.imports import when_imported
from interop.adapters import exports

# The members of at::RecordFunctionCallback, as watch/torch_operations.cpp has them.
_CALLBACK = (
    "StartCallbackstart_;EndCallbackend_;doublesampling_prob_=1.0;"
    "std::array<bool,static_cast<size_t>(RecordScope::NUM_SCOPES)>scopes_={};"
    "boolneeds_inputs_=false;boolneeds_outputs_=false;boolneeds_ids_=false;};"
)
_SCOPES = 10

_leases: dict[int, tuple[object, _engine.Lease]] = {}


def _or_note(what: str, watch: Callable[[], None]) -> None:
    try:
        watch()
    except (AttributeError, OSError, RuntimeError) as error:
        _engine.note_unseen(f"{what}: {error}")


def _require_known_callback(folder: str) -> None:
    with open(os.path.join(folder, "include/ATen/record_function.h")) as file:
        header = re.sub(r"//.*|\s", "", file.read())
    scopes = re.search(r"RecordScope:uint8_t\{FUNCTION=0,(.*?)NUM_SCOPES", header)
    if _CALLBACK not in header or not scopes or scopes[1].count(",") + 1 != _SCOPES:
        raise RuntimeError("its callbacks are not laid out as interop expects")


def _written_arguments(torch: ModuleType) -> dict[str, int]:
    return {
        f"{schema.name}.{schema.overload_name}": sum(
            1 << index
            for index, argument in enumerate(schema.arguments[:64])
            if argument.alias_info and argument.alias_info.is_write
        )
        for schema in torch._C._jit_get_all_schemas()
        if schema.is_mutable
    }


def _watch_torch_operations(torch: ModuleType, folder: str) -> None:
    _require_known_callback(folder)
    _engine.watch_torch_operations(f"{folder}/lib/libtorch_cpu.so", _written_arguments(torch))
    a, b = torch.zeros(1, device="cpu"), torch.zeros(1, device="cpu")
    _engine.begin_torch_probe(a._cdata, b._cdata)
    torch.add(a, b)
    torch.cat([a, b])
    if not _engine.end_torch_probe():
        raise RuntimeError("its arguments are not where interop expects")


def _note_profiler(torch: ModuleType) -> None:
    profile = torch.autograd.profiler.profile
    prepare = profile._prepare_trace

    @functools.wraps(prepare)
    def prepare_and_note(*args: Any, **kwargs: Any) -> Any:
        _engine.note_unseen("what torch's profiler does to CUPTI, which serves one tool at a time")
        return prepare(*args, **kwargs)

    profile._prepare_trace = prepare_and_note


def _meet_torch(torch: ModuleType) -> None:
    folder = torch.__path__[0]
    name = f"torch {torch.__version__}"
    _or_note(f"what {name} reads and writes", lambda: _watch_torch_operations(torch, folder))
    _or_note(f"whether the profiler of {name} ran", lambda: _note_profiler(torch))
    if torch.version.cuda:
        library = f"{folder}/lib/libc10_cuda.so"
        _or_note(f"the blocks of {name}", lambda: _engine.watch_torch_blocks(library))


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
    _or_note("CuPy's blocks on other threads", lambda: _enter_on_every_thread(hook))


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
    when_imported("torch", _meet_torch)
    when_imported("cupy", _meet_cupy)
    for package, what in (
        ("jax", "the blocks in JAX's pool, except those of arrays that it handed over"),
        ("rmm", "the blocks in RMM's pool resources"),
    ):
        when_imported(package, lambda _, what=what: _engine.note_unseen(what))  # type: ignore[misc]
    exports.listen(_note_hand_over)
