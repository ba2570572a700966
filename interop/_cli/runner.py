"""`interop run`: installs one pool in a script that cannot be edited, and in its children.

Nothing here imports a library or starts CUDA before the script does, since the script may still
set CUDA_VISIBLE_DEVICES, or fork.
"""

import atexit
import contextlib
import functools
import importlib.util
import json
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple, NoReturn

import interop
from interop import _native, adapters
from interop._pools import install
from interop.resources import default

_SETTINGS = "INTEROP_RUN"


class Settings(NamedTuple):
    limit: int | None
    track: bool
    ordering: str | None
    libraries: list[str]


def run(settings: Settings, command: Sequence[str]) -> NoReturn:
    """Becomes the script's process, which so keeps its signals and exit status."""
    startup = os.path.join(os.path.dirname(__file__), "startup")
    env = os.environ | {_SETTINGS: json.dumps(settings)}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [startup, env.get("PYTHONPATH")]))
    if "numba" in settings.libraries:
        env["NUMBA_CUDA_MEMORY_MANAGER"] = "interop.adapters.numba"
    os.execve(sys.executable, [sys.executable, *command], env)


class _AfterImport:
    """An import hook that calls back once a package has been imported."""

    def __init__(self, package: str, callback: Callable[[], None]) -> None:
        self._package, self._callback = package, callback
        self._searching = False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != self._package or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec and spec.loader:
            loader: Any = spec.loader

            def execute(module: ModuleType) -> None:
                del loader.exec_module
                loader.exec_module(module)
                self._callback()

            loader.exec_module = execute
        return spec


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
    this = _Run(settings)
    hooks: list[Any] = [_AfterImport("torch", this.torch_imported)]
    if "cupy" in settings.libraries:
        hooks.append(_AfterImport("cupy", functools.partial(this.hook_into, "cupy")))
    sys.meta_path[:0] = hooks
    if settings.track:
        atexit.register(this.print_report, os.getpid())
