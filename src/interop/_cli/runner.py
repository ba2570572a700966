"""`interop run`: one pool, or protect(), in a script that cannot be edited and in its children.

Nothing here imports a library or starts CUDA before the script does, since the script may still
set CUDA_VISIBLE_DEVICES, or fork.
"""

import atexit
import contextlib
import functools
import json
import os
import signal
import sys
from collections.abc import Sequence
from operator import attrgetter
from typing import Literal, NamedTuple, NoReturn

import interop
from interop import _native
from interop._allocator import install
from interop._cli import launch
from interop._registry import lookup
from interop._util.imports import when_imported
from interop.resources import default

_SETTINGS = "INTEROP_RUN"


class Settings(NamedTuple):
    limit: int | None
    track: bool
    ordering: Literal["auto", "context", "declared"] | None
    libraries: list[str]
    safe: bool
    provoke: str | None


def run(settings: Settings, command: Sequence[str]) -> NoReturn:
    """Becomes the script's process, which so keeps its signals and exit status."""
    env = launch.environment(**{_SETTINGS: json.dumps([*settings, os.getpid()])})
    if settings.provoke:
        from interop._check import process, provoking

        env = provoking.SETTINGS | env | {process.CUPTI: process.cupti_path()}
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

    def hook_into(self, library: str, _module: object = None) -> None:
        install.installer_of(library)(self._provider, contextlib.ExitStack())

    def torch_imported(self) -> None:
        from interop.adapters.torch import allocator as torch

        if not torch.is_cuda_build():
            return
        if "torch" in self._settings.libraries:
            return self.hook_into("torch")
        # From here on the others draw on torch's allocator, so one limit there covers them all.
        self._provider = functools.cache(self._build)
        default.set_provider(self._provider)
        if self._settings.limit is not None:
            torch.limit_own_allocator(self._settings.limit)
        if self._settings.track:
            torch.record_stacks()

    def print_report(self, pid: int, always: bool) -> None:
        """A child that has used no GPU memory stays silent."""
        if pid != os.getpid():
            return
        peaks = {"through interop": sum(mr.peak_bytes for mr in self._trackers)}
        if lookup.is_in_use("torch"):
            from interop.adapters.torch import allocator

            peaks["in torch's allocator"] = allocator.own_peak()
        sizes = [f"{_native.format_bytes(peak)} {where}" for where, peak in peaks.items() if peak]
        if not sizes and not always:
            return
        parts = [f"interop run: process {pid} peaked at {', and '.join(sizes) or '0 B'}."]
        for mr in filter(attrgetter("peak_bytes"), self._trackers):
            parts.append(mr.at_peak().table(f"At the peak on GPU {mr.device_id}").as_text() + "\n")
        print(*parts, "At exit:", interop.report(), sep="\n", file=sys.stderr, flush=True)

    def report_at_the_end(self, always: bool) -> None:
        report = functools.partial(self.print_report, os.getpid(), always)

        def terminated(number: int, _frame: object) -> None:
            signal.signal(number, signal.SIG_DFL)
            try:
                report()
            finally:
                signal.raise_signal(number)

        atexit.register(report)
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, terminated)
            # A forked child has nothing to report, and may be stopped while it runs no Python.
            os.register_at_fork(after_in_child=lambda: _forget_handler(terminated))


def _forget_handler(handler: object) -> None:
    if signal.getsignal(signal.SIGTERM) is handler:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def start_in_this_process() -> None:
    if _SETTINGS not in os.environ:
        return
    *options, first_process = json.loads(os.environ[_SETTINGS])
    settings = Settings(*options)
    interop.configure(ordering=settings.ordering)
    if settings.safe:
        interop.protect()
    if settings.provoke:
        from interop._check import provoking

        provoking.start(settings.provoke, os.getpid() == first_process)
    if not settings.libraries:
        return
    this = _Run(settings)
    when_imported("torch", lambda _: this.torch_imported())
    for library in set(settings.libraries) - {"torch", "numba"}:
        when_imported(library, functools.partial(this.hook_into, library))
    if settings.track:
        this.report_at_the_end(always=os.getpid() == first_process)
