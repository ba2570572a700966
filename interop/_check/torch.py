"""Watches torch's blocks, and what its operations read and write."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from interop._check import _engine

# The members of at::RecordFunctionCallback, as watch/torch_operations.cpp has them.
_CALLBACK = (
    "StartCallbackstart_;EndCallbackend_;doublesampling_prob_=1.0;"
    "std::array<bool,static_cast<size_t>(RecordScope::NUM_SCOPES)>scopes_={};"
    "boolneeds_inputs_=false;boolneeds_outputs_=false;boolneeds_ids_=false;};"
)
_SCOPES = 10
# What watch/torch_views.cpp relies on.
_DISPATCHER = {
    "OperatorEntry.h": (
        "private:OperatorNamename_;",
        "std::unique_ptr<c10::SafePyObject>report_error_callback_;constboolis_observed_;",
    ),
    "Dispatcher.h": (
        "{}impl::OperatorEntryop;",
        "~OperatorHandle();",
        "Dispatcher::OperatorDef*operatorDef_;"
        "std::list<Dispatcher::OperatorDef>::iteratoroperatorIterator_;};",
    ),
}
# These start no kernel, like the views. torch passes over the last four by itself.
_IDLE = re.compile(
    r"aten::(empty(_like|_strided)?|item|_local_scalar_dense|result_type|_unsafe_view"
    r"|is_leaf|output_nr|_version|is_complex)"
)


@contextlib.contextmanager
def _or_note(what: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, OSError, RuntimeError) as error:
        _engine.note_unseen(f"{what}: {error}")


def _header(folder: str, name: str) -> str:
    with open(os.path.join(folder, "include/ATen", name)) as file:
        return re.sub(r"//.*|\s", "", file.read())


def _require_known_callback(folder: str) -> None:
    header = _header(folder, "record_function.h")
    scopes = re.search(r"RecordScope:uint8_t\{FUNCTION=0,(.*?)NUM_SCOPES", header)
    if _CALLBACK not in header or not scopes or scopes[1].count(",") + 1 != _SCOPES:
        raise RuntimeError("its callbacks are not laid out as interop expects")


def _written_arguments(schemas: list[Any]) -> dict[str, int]:
    return {
        f"{schema.name}.{schema.overload_name}": sum(
            1 << index
            for index, argument in enumerate(schema.arguments[:64])
            if argument.alias_info and argument.alias_info.is_write
        )
        for schema in schemas
        if schema.is_mutable
    }


def _watch_operations(torch: ModuleType, folder: str, schemas: list[Any]) -> None:
    _require_known_callback(folder)
    _engine.watch_torch_operations(f"{folder}/lib/libtorch_cpu.so", _written_arguments(schemas))
    a, b = torch.zeros(1, device="cpu"), torch.zeros(1, device="cpu")
    _engine.begin_torch_probe(a._cdata, b._cdata)
    torch.add(a, b)
    torch.cat([a, b])
    if not _engine.end_torch_probe():
        raise RuntimeError("its arguments are not where interop expects")


def _is_idle(schema: Any) -> bool:
    """One that may return a copy in place of a view has another operation make it."""
    if not schema.name.startswith("aten::") or schema.is_mutable:
        return False
    return bool(_IDLE.fullmatch(schema.name)) or any(each.alias_info for each in schema.returns)


def _ignore_idle_operations(torch: ModuleType, folder: str, schemas: list[Any]) -> None:
    """Only to save time, so a torch that is laid out otherwise is left as it is."""
    for name, parts in _DISPATCHER.items():
        header = _header(folder, f"core/dispatch/{name}")
        if not all(part in header for part in parts):
            return
    dispatched = set(torch._C._dispatch_get_all_op_names())
    names = [(schema.name, schema.overload_name) for schema in schemas if _is_idle(schema)]
    names = [name for name in names if ".".join(filter(None, name)) in dispatched]
    _engine.ignore_torch_operations(f"{folder}/lib/libtorch_cpu.so", names)


def _note_profiler(torch: ModuleType) -> None:
    profile = torch.autograd.profiler.profile
    prepare = profile._prepare_trace

    @functools.wraps(prepare)
    def prepare_and_note(*args: Any, **kwargs: Any) -> Any:
        _engine.note_unseen("what torch's profiler does to CUPTI, which serves one tool at a time")
        _engine.stop_ignoring_torch_operations()
        return prepare(*args, **kwargs)

    profile._prepare_trace = prepare_and_note


def watch(torch: ModuleType) -> None:
    folder = torch.__path__[0]
    name = f"torch {torch.__version__}"
    with _or_note(f"what {name} reads and writes"):
        schemas = torch._C._jit_get_all_schemas()
        _watch_operations(torch, folder, schemas)
        with contextlib.suppress(AttributeError, OSError, RuntimeError):
            _ignore_idle_operations(torch, folder, schemas)
    with _or_note(f"whether the profiler of {name} ran"):
        _note_profiler(torch)
    if torch.version.cuda:
        with _or_note(f"the blocks of {name}"):
            _engine.watch_torch_blocks(f"{folder}/lib/libc10_cuda.so")
