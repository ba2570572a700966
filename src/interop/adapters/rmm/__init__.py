"""RMM, which has memory resources and no arrays."""

import rmm  # noqa: F401

from interop._registry import exporting, lookup

ADAPTER = exporting.without_arrays("rmm")
lookup.add(ADAPTER)
