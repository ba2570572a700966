"""Memory that is shared between processes.

`exporter` makes handles, and `importer` opens them. `server` and `client` are their two ends of the
socket, and `protocol` is what they say. A `ring` carries batches: `worker_ring` for a loader, and
`queue` for a channel, with its `gpu_memory`, its `peers`, and a `member` for each copy of it.
"""

from interop.sharing.handle import SharedHandle

__all__ = ["SharedHandle"]
