"""GPU memory shared between processes, with no copy.

`exporter` makes handles, and `importer` opens them. `server` and `client` are their two ends of the
socket, and `protocol` is what they say. `ring` is host memory, for batches.
"""

from interop.sharing.handle import SharedHandle

__all__ = ["SharedHandle"]
