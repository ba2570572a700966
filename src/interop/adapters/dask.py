"""Dask: Buffers as the data of tasks, and one pool on each worker.

Importing this registers the serializers and `sizeof`.
"""

import contextlib
import functools
from collections.abc import Iterable, Sequence
from typing import Any, Literal

try:
    from dask.sizeof import sizeof
    from distributed.diagnostics.plugin import WorkerPlugin
    from distributed.protocol import dask_deserialize, dask_serialize
    from distributed.protocol.cuda import cuda_deserialize, cuda_serialize
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"this needs {error.name}, which is not installed. "
        "In interop's checkout, run: pip install '.[dask]'",
        name=error.name,
    ) from None

from interop import _native, pickling
from interop._allocator import install
from interop._arrays import layouts
from interop._native import Buffer
from interop._registry import lookup
from interop._util.sizes import parse_size
from interop.resources import default

Message = tuple[dict[str, Any], list[Any]]


def _size(buffer: Buffer) -> int:
    return 0 if buffer.is_closed else layouts.Layout.of(buffer).span


def _for_host_transport(buffer: Buffer) -> Message:
    return pickling.describe(buffer), [pickling.host_bytes(buffer).data]


def _from_host_transport(header: dict[str, Any], frames: Sequence[Any]) -> Buffer:
    (frame,) = frames
    return pickling.restore(header, frame)


def _for_cuda_transport(buffer: Buffer) -> Message:
    """Serializes a Buffer for a CUDA transport.

    Device memory with no gaps goes as it is, and the rest as it would over TCP.
    """
    header = pickling.describe(buffer)
    if header["memory"] != "device" or not buffer.size or layouts.has_gaps(buffer):
        return _for_host_transport(buffer)
    frame = layouts.span(buffer)
    frame.sync()  # a transport reads it on no stream of ours
    return header, [frame]


def _from_cuda_transport(header: dict[str, Any], frames: Sequence[Any]) -> Buffer:
    (frame,) = frames
    if not hasattr(frame, "__cuda_array_interface__"):
        return pickling.restore(header, frame)
    pickling.check_version(header)
    span = _native.wrap(frame).view("uint8", -1)
    with pickling.reading_header():
        return layouts.Layout.parse(header).over(span)


sizeof.register(Buffer, _size)
dask_serialize.register(Buffer, _for_host_transport)
dask_deserialize.register(Buffer, _from_host_transport)
cuda_serialize.register(Buffer, _for_cuda_transport)
cuda_deserialize.register(Buffer, _from_cuda_transport)


class InteropPlugin(WorkerPlugin):
    """Puts the libraries of each worker, restarted and later ones included, on one pool.

    The pool is torch's allocator if the worker has torch and `libraries` does not name it, and
    otherwise interop's. A worker with no GPU gets the serializers alone.

    Args:
        libraries: As for `install`.
        limit: Bounds the pool, for each worker and GPU.
        track: Whether `interop.default_resource()` becomes a `TrackingResource`.
        ordering: As for `configure`.

    Examples:
        >>> from interop.adapters.dask import InteropPlugin
        >>> plugin = InteropPlugin(limit="4GiB")  # for client.register_plugin()
    """

    name = "interop"

    def __init__(
        self,
        *,
        libraries: Iterable[str] | None = None,
        limit: int | str | None = None,
        track: bool = False,
        ordering: Literal["auto", "context", "declared"] | None = None,
    ) -> None:
        self.libraries = None if libraries is None else install.chosen_libraries(libraries)
        self.limit = None if limit is None else parse_size(limit, "limit")
        if ordering not in (None, "auto", "context", "declared"):
            raise ValueError(f"ordering must be 'auto', 'context' or 'declared', not {ordering!r}")
        self.track, self.ordering = track, ordering

    def setup(self, worker: Any) -> None:
        _native.configure(ordering=self.ordering)
        if not _native.device_count():
            return
        names = install.chosen_libraries() if self.libraries is None else self.libraries
        with contextlib.suppress(ModuleNotFoundError):
            lookup.record("torch")  # now, or a task that imports it would start a second pool
        pool = install.plain_provider(names)
        if self.limit is not None and pool is not default.pool:
            from interop.adapters.torch import allocator

            allocator.limit_own_allocator(self.limit)
        provider = functools.cache(lambda gpu: install.adapted(pool(gpu), self.limit, self.track))
        install.install_provider(provider, names)
        if self.track:
            install.track_torchs_own(names)

    def teardown(self, worker: Any) -> None:
        install.uninstall()
