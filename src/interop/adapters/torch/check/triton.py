"""Tells the checker what Triton's kernels do with their parameters, which are torch's tensors."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from interop._check import _engine, ptx
from interop._check.notes import or_note, reading_kernel


def _describe(module: int, _function: int, name: str, files: Mapping[str, str], _hash: str) -> None:
    with reading_kernel(name):
        for path in files.values():
            if path.endswith(".ptx"):
                _engine.describe_kernel(module, name, ptx.roles(Path(path).read_text(), name))


def watch(undo: ExitStack, triton: Any) -> None:
    with or_note("what Triton's kernels read and write"):
        hooks = triton.knobs.runtime.kernel_load_end_hook
        hooks.add(_describe)
        undo.callback(hooks.remove, _describe)
