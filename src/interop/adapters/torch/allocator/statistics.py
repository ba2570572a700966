"""torch's memory statistics and limit, which it loses with its own allocator."""

from typing import Any

import torch

from interop import _native
from interop.adapters.torch import private

_FIELDS = ("current", "peak", "allocated", "freed")
_COUNTS = ("allocation", "active", "segment")
_SIZES = ("allocated_bytes", "active_bytes", "requested_bytes", "reserved_bytes")
_NEVER = ("num_alloc_retries", "num_sync_all_streams", "num_device_alloc", "num_device_free")
_fractions: dict[int, float] = {}


def _statistics(device: int) -> dict[str, Any]:
    """Gives our counts in the form of torch's statistics.

    The pool is shared, so torch has reserved only what it uses. It has no small pool.
    """
    counts, sizes, failures = _native.torch_statistics(device)
    nothing = dict.fromkeys(_FIELDS, 0)
    values = dict.fromkeys(_COUNTS, counts) | dict.fromkeys(_SIZES, sizes)
    values |= dict.fromkeys(("inactive_split", "inactive_split_bytes"), (0,) * len(_FIELDS))
    named = {name: dict(zip(_FIELDS, each, strict=True)) for name, each in values.items()}
    return (
        {name: {"all": s, "large_pool": s, "small_pool": nothing} for name, s in named.items()}
        | dict.fromkeys(_NEVER, 0)
        | {"num_ooms": failures, "max_split_size": -1}
        | dict.fromkeys(("oversize_allocations", "oversize_segments"), nothing)
    )


def _set_fraction(fraction: float, device: int) -> None:
    total = torch.cuda.get_device_properties(device).total_memory
    _native.limit_torch(device, int(fraction * total))
    _fractions[device] = fraction


def stand_in() -> None:
    ours = (
        _statistics,
        lambda device: _native.reset_torch_statistics(device, True),
        lambda device: _native.reset_torch_statistics(device, False),
        _set_fraction,
        lambda device: _fractions.get(device, 1.0),
    )
    if found := private.statistics.get():
        vars(found[0]).update(zip(private.STATISTICS, ours, strict=True))
