"""The CPU quota of a container, which the affinity mask does not show."""

import contextlib
import os
from collections.abc import Iterator

from interop import _native

# In cgroup v2 and v1: the controller's name, and the files with the quota and its period.
_FILES = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}


def _read(*path: str) -> str:
    with contextlib.suppress(OSError), open("/".join(path)) as file:
        return file.read()
    return ""


def _quotas(root: str) -> Iterator[float]:
    """Reads the CPU quota of the process's group, and of each above it.

    A container sees its own as the topmost.
    """
    for line in _read(root, "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        for controller in _FILES.keys() & controllers.split(","):
            names = group.rstrip("/").split("/")
            for depth in range(len(names)):
                folder = root, "sys/fs/cgroup", controller, *names[: depth + 1]
                words = " ".join(_read(*folder, name) for name in _FILES[controller]).split()
                if len(words) == 2 and words[0].isdigit():
                    yield int(words[0]) / int(words[1])


def heed_cpu_quota(root: str = "") -> None:
    """Limits the copying threads to the CPU quota, or the whole container would be throttled."""
    _native.set_cpu_quota(int(min(_quotas(root), default=os.cpu_count() or 1)))
