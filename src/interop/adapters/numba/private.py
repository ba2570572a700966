"""Every internal name of Numba's that we use, with what happens when it is gone."""

import functools
import re
from importlib import import_module

from interop._registry import lookup
from interop._registry.libraries import NUMBA_FLAVOURS
from interop._registry.private import PrivateNames, attribute_name, set_by_init
from interop.adapters.numba import flavours

# From this release on, a launch reads a tensor through torch's C interface.
_VIEWS_ARGUMENTS_FROM = (0, 25)


class Names:
    def __init__(self, flavour: str) -> None:
        home = NUMBA_FLAVOURS[flavour]
        import_module(home)
        version = import_module(flavour).__version__ if lookup.can_import(flavour) else ""
        release = tuple(map(int, re.findall(r"\d+", version)[:2]))
        self.table = table = PrivateNames(flavour.replace("_", "-"), version)
        driver, arrays = f"{home}.cudadrv.driver:", f"{home}.cudadrv.devicearray:"

        no_arrays = "interop cannot make its arrays"
        self.driver = table.or_error(driver, loss=no_arrays)
        self.array = table.or_error(f"{arrays}DeviceNDArray", loss=no_arrays)
        self.gpus = table.or_error(f"{home}.cudadrv.devices:gpus", loss=no_arrays)
        self.device_array = table.or_error(f"{home}.api:device_array", loss=no_arrays)
        self.from_dtype = table.or_error(f"{home}.np.numpy_support:from_dtype", loss=no_arrays)
        self.array_type = table.or_slower(f"{home}.types:Array", None)

        # Without these we hold the array itself, and trust none of its streams to last.
        self.counted = table.or_slower(f"{driver}AutoFreePointer", None)
        self.count = table.or_slower(f"{driver}MemoryPointer.refct", None, find=set_by_init)
        self.own_manager = table.or_slower(f"{driver}NumbaCUDAMemoryManager", ())
        self.is_external = table.or_slower(f"{driver}Stream.external", None, find=set_by_init)

        no_manager = "it cannot allocate from interop"
        self.no_size = table.or_error(f"{driver}_SizeNotSet", loss=no_manager)
        self.manager = table.or_error(
            f"{driver}_memory_manager", loss=no_manager, find=attribute_name
        )
        self.pending_bytes = table.or_off(
            f"{driver}_PendingDeallocs._size",
            loss="report() leaves out its allocations",
            find=set_by_init,
        )

        self.array_base = table.or_off(
            f"{arrays}DeviceNDArrayBase",
            loss="the hand-overs of its arrays cannot be followed",
        )
        self.argument_view = table.or_off(
            arrays,
            f"{arrays}_to_strided_memory_view",
            loss="the tensors that are passed to its kernels cannot be followed",
            applies=flavour == flavours.CLASSIC and release >= _VIEWS_ARGUMENTS_FROM,
        )
        self.importer = table.or_error(
            f"{home}.api:",
            f"{home}.api:from_cuda_array_interface",
            loss="protect() cannot keep the memory that as_cuda_array() views",
        )

        # The checker, which lists these as unseen.
        no_effects = "the checker cannot tell its kernels' reads from their writes"
        is_classic = flavour == flavours.CLASSIC
        kernel = f"{home}.dispatcher:_Kernel"
        self.kernel_launch = table.or_error(
            kernel, f"{kernel}.launch", loss=no_effects, applies=is_classic
        )
        self.kernel_types = table.or_error(
            f"{home}.types:",
            f"{home}.np.numpy_support:as_dtype",
            loss=no_effects,
            applies=is_classic,
        )


of = functools.cache(Names)


def tables() -> list[PrivateNames]:
    return [of(flavour).table for flavour in flavours.installed()]
