"""What keeps a Numba array's memory alive, apart from the array."""

import weakref
from typing import Any

from interop import _native
from interop._native import Buffer
from interop._protect.kept import Kept
from interop.adapters.numba import flavours, private


class _Claim:
    """Our one count on an allocation whose arrays and views Numba counts."""

    def __init__(self, allocation: Any, count: str) -> None:
        self._share, self._count = allocation.own(), count
        allocation._interop_claim = weakref.ref(self)

    def _interop_is_in_use(self) -> bool:
        """Whether Numba still uses this memory. The memory policy asks before it waits for it."""
        try:
            return getattr(self._share, self._count) > 1
        except ReferenceError:  # Numba has been reset
            return False


def _counted_allocation(array: Any, names: private.Names) -> Any:
    owner = getattr(array.gpu_data, "owner", None)
    return owner if issubclass(type(owner), names.counted or ()) else None  # not a proxy for one


def keeper_of(array: Any) -> Any:
    """The same for all views of one allocation, so that they count as one array."""
    memory, names = array.gpu_data, private.of(flavours.of(array))
    if not names.counted or not names.count:
        return memory
    if (allocation := _counted_allocation(array, names)) is not None:
        claim = getattr(allocation, "_interop_claim", lambda: None)()
        return claim or _Claim(allocation, names.count)
    # Anything else may be a view's own object, whose end means something.
    return memory.owner if type(memory).__name__ in ("MemoryPointer", "OwnedPointer") else memory


def import_array(array: Any, stream: Any, owner: Any) -> Buffer:
    # Not through its CUDA Array Interface, which can call a broadcast array contiguous.
    return _native.import_pointer(
        address(array),
        array.shape,
        array.strides,
        array.dtype,
        readonly=False,
        owner=owner,
        on_host=False,
        producer=array.stream or None,
        stream=stream,
    )


class _KeptPlainMemory(Kept):
    """A claim on memory from Numba's own manager.

    Numba's own manager frees with a call that waits for the GPU, so only a graph needs us to hold
    its memory.
    """

    def __init__(self, array: Any) -> None:
        super().__init__(import_array(array, None, array.gpu_data))
        self._memory = weakref.ref(array.gpu_data)

    def __enter__(self) -> Buffer:
        _native.set_owner(self.buffer, self._memory())
        return self.buffer

    def __exit__(self, *_: object) -> None:
        _native.drop_owner(self.buffer)


def keep(array: Any) -> Kept:
    names = private.of(flavours.of(array))
    allocation = _counted_allocation(array, names)
    if allocation and type(allocation.context.memory_manager) is names.own_manager:
        return _KeptPlainMemory(array)
    return Kept(import_array(array, None, keeper_of(array)))


def address(array: Any) -> int:
    return array.device_ctypes_pointer.value or 0
