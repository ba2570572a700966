"""`interop run`: one pool, or protect(), in a script that cannot be edited and in its children.

Nothing here imports a library or starts CUDA before the script does, since the script may still
set CUDA_VISIBLE_DEVICES, or fork.
"""

import atexit
import contextlib
import functools
import json
import os
import sys
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import interop
from interop import _native, adapters
from interop._cli import launch
from interop._pools import install
from interop._runtime.imports import when_imported
from interop.resources import default

_SETTINGS = "INTEROP_RUN"


class Settings(NamedTuple):
    limit: int | None
    track: bool
    ordering: str | None
    libraries: list[str]
    safe: bool


def run(settings: Settings, command: Sequence[str]) -> NoReturn:
    """Becomes the script's process, which so keeps its signals and exit status."""
    env = launch.environment(**{_SETTINGS: json.dumps(settings)})
    if "numba" in settings.libraries:
        env["NUMBA_CUDA_MEMORY_MANAGER"] = "interop.adapters.numba"
    os.execve(command[0], list(command), env)


class _Run:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._trackers: list[interop.TrackingResource] = []
        self._provider: default.Provider = functools.cache(self._build)
        default.set_provider(self._provider)

    def _build(self, device: int) -> interop.MemoryResource:
        pool = install.plain_provider(self._settings.libraries)
        mr = install.adapted(pool(device), self._settings.limit, self._settings.track)
        if isinstance(mr, interop.TrackingResource):
            self._trackers.append(mr)
        return mr

    def hook_into(self, library: str) -> None:
        adapters.allocator(library).install(self._provider, contextlib.ExitStack())

    def torch_imported(self) -> None:
        adapters.adapter("torch")
        torch = adapters.allocator("torch")
        if not torch.is_cuda_build():
            return
        if "torch" in self._settings.libraries:
            return self.hook_into("torch")
        # From here on the others draw on torch's allocator, so one limit there covers them all.
        self._provider = functools.cache(self._build)
        default.set_provider(self._provider)
        if self._settings.limit is not None:
            torch.limit_own_allocator(self._settings.limit)

    def print_report(self, pid: int) -> None:
        if pid == os.getpid() and (peak := sum(mr.peak_bytes for mr in self._trackers)):
            title = f"interop run: process {pid} peaked at {_native.format_bytes(peak)}. At exit:"
            print(title, interop.report(), sep="\n", file=sys.stderr)


def start_in_this_process() -> None:
    if _SETTINGS not in os.environ:
        return
    settings = Settings(*json.loads(os.environ[_SETTINGS]))
    interop.configure(ordering=settings.ordering)
    if settings.safe:
        interop.protect()
    if not settings.libraries:
        return
    this = _Run(settings)
    when_imported("torch", lambda _: this.torch_imported())
    if "cupy" in settings.libraries:
        when_imported("cupy", lambda _: this.hook_into("cupy"))
    if settings.track:
        atexit.register(this.print_report, os.getpid())
