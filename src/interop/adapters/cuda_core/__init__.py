"""cuda.core, which has memory resources and no arrays."""

from interop._registry import exporting, lookup

ADAPTER = exporting.without_arrays("cuda_core")
lookup.add(ADAPTER)
