"""Watches torch's blocks and graphs, and what its operations read and write."""

import functools
import os
import re
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from interop._check import _engine
from interop._check.hooks import CheckHooks
from interop._check.notes import or_note
from interop._util.imports import when_imported
from interop._util.patching import replace
from interop.adapters.torch import private
from interop.adapters.torch.check import triton

# The members of at::RecordFunctionCallback, as checker/watch/torch_operations.cpp has them.
_CALLBACK = (
    "StartCallbackstart_;EndCallbackend_;doublesampling_prob_=1.0;"
    "std::array<bool,static_cast<size_t>(RecordScope::NUM_SCOPES)>scopes_={};"
    "boolneeds_inputs_=false;boolneeds_outputs_=false;boolneeds_ids_=false;};"
)
_SCOPES = 10
_ALLOCATOR = "Allocator{virtual~Allocator()=default;virtualDataPtrallocate(size_tn)=0;"
# Their schemas do not say so. Each has the argument that turns the update on, if it has one.
_UPDATES_STATISTICS = {
    "aten::batch_norm": "training",
    "aten::_batch_norm_impl_index": "training",
    "aten::native_batch_norm": "training",
    "aten::_native_batch_norm_legit": "training",
    "aten::cudnn_batch_norm": "training",
    "aten::instance_norm": "use_input_stats",
    "aten::batch_norm_update_stats": None,
    "aten::batch_norm_gather_stats": None,
    "aten::batch_norm_gather_stats_with_counts": None,
}


def _header(folder: str, name: str) -> str:
    with open(os.path.join(folder, "include", name)) as file:
        return re.sub(r"//.*|\s", "", file.read())


def _require_known_callback(folder: str) -> None:
    header = _header(folder, "ATen/record_function.h")
    scopes = re.search(r"RecordScope:uint8_t\{FUNCTION=0,(.*?)NUM_SCOPES", header)
    if _CALLBACK not in header or not scopes or scopes[1].count(",") + 1 != _SCOPES:
        raise RuntimeError("its callbacks are not laid out as interop expects")


def _writes_of(schema: Any) -> tuple[int, int, int]:
    """Reads which arguments an operator writes, as WrittenArguments in checker/watch/watch.h."""
    names = [argument.name for argument in schema.arguments[:64]]
    declared = sum(
        1 << index
        for index, argument in enumerate(schema.arguments[:64])
        if argument.alias_info and argument.alias_info.is_write
    )
    if "running_mean" not in names or schema.name not in _UPDATES_STATISTICS:
        return declared, 0, -1
    statistics = 1 << names.index("running_mean") | 1 << names.index("running_var")
    flag = _UPDATES_STATISTICS[schema.name]
    return declared & ~statistics, statistics, names.index(flag) if flag else -1


def _written_arguments(schemas: list[Any]) -> dict[str, tuple[int, int, int]]:
    return {
        f"{schema.name}.{schema.overload_name}": _writes_of(schema)
        for schema in schemas
        if schema.is_mutable or schema.name in _UPDATES_STATISTICS
    }


def _watch_operations(undo: ExitStack, folder: str) -> None:
    schemas, address = private.schemas.get()(), private.tensor_address.get()
    _require_known_callback(folder)
    _engine.watch_torch_operations(f"{folder}/lib/libtorch_cpu.so", _written_arguments(schemas))
    undo.callback(_engine.stop_watching_torch_operations)
    a, b = torch.zeros(1, device="cpu"), torch.zeros(1, device="cpu")
    _engine.begin_torch_probe(getattr(a, address), getattr(b, address))
    torch.add(a, b)
    torch.cat([a, b])
    if not _engine.end_torch_probe():
        raise RuntimeError("its arguments are not where interop expects")


def _note_profiler(undo: ExitStack) -> None:
    profile, name = torch.autograd.profiler.profile, private.profiler_start.get()
    prepare = getattr(profile, name)

    @functools.wraps(prepare)
    def prepare_and_note(*args: Any, **kwargs: Any) -> Any:
        _engine.note_fault("what torch's profiler does to CUPTI, which serves one tool at a time")
        return prepare(*args, **kwargs)

    replace(undo, profile, name, prepare_and_note)


def _as_housekeeping(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def unwatched(*args: Any, **kwargs: Any) -> Any:
        before = _engine.set_housekeeping(True)
        try:
            return method(*args, **kwargs)
        finally:
            _engine.set_housekeeping(before)

    return unwatched


def _segments() -> list[Any]:
    try:
        return torch.cuda.memory_snapshot() if torch.cuda.is_initialized() else []
    except RuntimeError:  # only its own caching allocator has snapshots, and private pools
        return []


def _reserve_private_pools() -> None:
    """Tells the checker of the graphs' private pools.

    Graphs use such a pool's memory whether or not a tensor has it.
    """
    for segment in _segments():
        if any(segment["segment_pool_id"]):
            _engine.reserve_for_graphs(segment["address"], segment["total_size"])


def _find_older_blocks() -> None:
    for segment in _segments():
        address = segment["address"]
        for block in segment["blocks"]:
            if block["state"] == "active_allocated":
                _engine.found(address, block["size"], "torch", segment["stream"])
            address += block["size"]


def _watch_graphs(undo: ExitStack) -> None:
    """Tells the checker of torch's captures and replays.

    Before a capture and each replay, torch fills its random state on the current stream. No user
    can order those fills, and the graph's own work is seen all the same.
    """
    graph: Any = torch.cuda.CUDAGraph
    end = graph.capture_end

    @functools.wraps(end)
    def end_and_reserve(*args: Any, **kwargs: Any) -> Any:
        result = end(*args, **kwargs)
        with or_note("which memory torch keeps for its graphs"):
            _reserve_private_pools()
        return result

    for name in ("capture_begin", "replay"):
        replace(undo, graph, name, _as_housekeeping(getattr(graph, name)))
    replace(undo, graph, "capture_end", end_and_reserve)


def _watch_managed_graphs(undo: ExitStack, _module: object) -> None:
    """Tells the checker of torch.compile's own graphs.

    torch.compile replays a graph only if its inputs are where they were, be they new tensors.
    """
    with or_note("which inputs torch.compile checks before a replay"):
        cls, record = private.graph_recording.get()

        @functools.wraps(record)
        def vouch_and_record(node: Any, model: Any, inputs: list[Any]) -> Any:
            _engine.vouch_for_inputs([x.data_ptr() for x in inputs if isinstance(x, torch.Tensor)])
            try:
                return record(node, model, inputs)
            finally:
                _engine.vouch_for_inputs(None)

        replace(undo, cls, record.__name__, vouch_and_record)


def _watch_backward(undo: ExitStack) -> None:
    run = private.run_backward.get()

    @functools.wraps(run)
    def note_and_run(*args: Any, **kwargs: Any) -> Any:
        _engine.begin_backward()
        return run(*args, **kwargs)

    replace(undo, torch.autograd, run.__name__, note_and_run)


def _watch_pinned_blocks(folder: str) -> None:
    if _ALLOCATOR not in _header(folder, "c10/core/Allocator.h"):
        raise RuntimeError("its allocators are not laid out as interop expects")
    _engine.watch_torch_pinned_blocks(f"{folder}/lib/libtorch_cpu.so")


def watch(undo: ExitStack) -> None:
    folder = torch.__path__[0]
    name = f"torch {torch.__version__}"
    with or_note(f"what {name} reads and writes"):
        _watch_operations(undo, folder)
    with or_note(f"whether the profiler of {name} ran"):
        _note_profiler(undo)
    with or_note(f"the graphs of {name}"):
        _watch_graphs(undo)
    with or_note(f"the line of each backward pass in {name}"):
        _watch_backward(undo)
    when_imported(private.GRAPH_TREES, functools.partial(_watch_managed_graphs, undo), undo)
    when_imported("triton", functools.partial(triton.watch, undo), undo)
    if torch.version.cuda:
        with or_note(f"the blocks of {name}"):
            _engine.watch_torch_blocks(f"{folder}/lib/libc10_cuda.so")
            _find_older_blocks()
        with or_note(f"the pinned blocks of {name}"):
            _watch_pinned_blocks(folder)
        with or_note(f"the cuBLAS workspaces of {name}"):
            _engine.watch_blas_workspaces(f"{folder}/lib/libtorch_cuda.so")


HOOKS = CheckHooks(
    watch, kineto=f"{torch.__path__[0]}/lib/libtorch_cpu.so" if torch.version.cuda else None
)
