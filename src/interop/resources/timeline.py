"""A TrackingResource's timeline as a plot and as a trace."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from interop import _native
from interop.resources.tracked import Change


def _stacks(changes: Sequence[Change]) -> dict[str, list[int]]:
    """Each library's live bytes after every change."""
    now: dict[str, int] = {}
    for change in changes:  # what each had before the timeline starts
        size = change.block.size
        now.setdefault(change.block.library, change.live_bytes + (size if change.freed else -size))
    stacks: dict[str, list[int]] = {library: [] for library in now}
    for change in changes:
        now[change.block.library] = change.live_bytes
        for library, stack in stacks.items():
            stack.append(now[library])
    return stacks


def plot(changes: Sequence[Change], ax: Any) -> Any:
    if ax is None:
        try:
            from matplotlib import pyplot
        except ModuleNotFoundError:
            raise ModuleNotFoundError("plot() needs matplotlib: pip install matplotlib") from None
        _, ax = pyplot.subplots(figsize=(8, 3), layout="constrained")
    stacks = _stacks(changes)
    peak = max(map(sum, zip(*stacks.values(), strict=True)), default=0)
    power = min(max(peak.bit_length() - 1, 0) // 10, 3)
    if stacks:
        heights = ([size / 1024**power for size in stack] for stack in stacks.values())
        ax.stackplot([change.seconds for change in changes], *heights, labels=stacks, step="post")
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    ax.set(xlabel="seconds", ylabel=f"live {('bytes', 'KiB', 'MiB', 'GiB')[power]}")
    return ax


def _events(changes: Sequence[Change]) -> Iterator[dict[str, Any]]:
    """A counter for each library, and a slice for each block's life."""
    open_slices: dict[int, int] = {}
    for number, (seconds, freed, block, live_bytes) in enumerate(changes):
        when = {"pid": os.getpid(), "tid": 0, "ts": seconds * 1e6}
        yield when | {"ph": "C", "name": block.library, "args": {"live bytes": live_bytes}}
        span = when | {"cat": "memory", "name": f"{block.library} blocks"}
        if not freed and block.size:
            open_slices[block.ptr] = number
            size, address = _native.format_bytes(block.size), hex(block.ptr)
            details = {"size": size, "address": address, "source": block.source}
            details["callers"] = " < ".join(block.stack[1:])
            yield span | {"ph": "b", "id": number, "args": details}
        elif freed and block.ptr in open_slices:
            yield span | {"ph": "e", "id": open_slices.pop(block.ptr)}


def save_trace(changes: Sequence[Change], path: str | os.PathLike[str]) -> None:
    Path(path).write_text(json.dumps({"traceEvents": list(_events(changes))}), encoding="ascii")
