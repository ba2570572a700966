"""DLPack's codes for the kinds of memory, which `__dlpack_device__()` gives first."""

HOST, DEVICE, PINNED, MANAGED = 1, 2, 3, 13
ON_GPU = DEVICE, MANAGED
"""The kinds that the libraries take for a GPU's. To them, pinned memory is the host's."""
