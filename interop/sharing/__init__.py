"""GPU memory shared between processes, with no copy.

exporter  makes handles; server lends their memory to the importers that ask
importer  opens handles; protocol is what the two say to each other
"""

from interop.sharing.handle import SharedHandle

__all__ = ["SharedHandle"]
