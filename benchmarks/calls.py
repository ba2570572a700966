"""The cost of single calls, each with its release, beside the peers'."""

import cupy
import rmm
import torch
import tvm_ffi
from cuda import core
from cuda.core.utils import StridedMemoryView
from numba import cuda as numba
from rmm.allocators.numba import RMMNumbaManager
from timing import interleave, per_call, row

import interop
from interop.adapters.numba.allocator import InteropNumbaManager

COUNT = 1 << 18

# Work, target, and the statements: ours, the peer's that the target refers to, and any others.
# A floor is what the libraries' own parts of our route cost, called from Python.
CASES = [
    ("`allocate` and free", 0.4, {
        "interop": "pool.allocate(1048576)",
        "cupy.cuda.alloc": "alloc(1048576)",
        "RMM async": "DeviceBuffer(size=1048576, mr=rmm_pool)",
        "cuda.core": "core_pool.allocate(1048576, stream=core_stream)",
    }),
    ("`empty` and free", 0.25, {
        "interop": "empty(262144, 'float32')",
        "torch.empty": "torch_empty(262144, device='cuda')",
    }),
    ("`__dlpack__(stream=-1)`", 1.25, {
        "interop": "buffer.__dlpack__(stream=-1)",
        "tvm-ffi": "ffi_tensor.__dlpack__(stream=-1)",
        "CuPy": "array.__dlpack__(stream=-1)",
    }),
    ("`wrap` a tensor", None, {
        "interop": "wrap(tensor)",
        "tvm-ffi and torch's checks": "ffi_wrap(tensor), tensor.requires_grad, tensor.is_neg()",
        "tvm-ffi": "ffi_wrap(tensor)",
        "cuda.core": "core_wrap(tensor, stream_ptr=1)",
    }),
    ("`wrap` a CuPy array", None, {
        "interop": "wrap(array)",
        "tvm-ffi": "ffi_wrap(array)",
        "cuda.core": "core_wrap(array, stream_ptr=1)",
        "floor: CuPy's attributes": "array.dtype, array.shape, array._c_contiguous, array.data.ptr, current(0).ptr",
    }),
    ("`wrap(cupy).to_numba()`", None, {
        "interop": "wrap(array).to_numba()",
        "as_cuda_array": "as_cuda_array(array)",
    }),
]  # fmt: skip


def namespace():
    array, tensor = cupy.zeros(COUNT, "float32"), torch.zeros(COUNT, device="cuda")
    device = core.Device(0)
    device.set_current()
    return {
        **{"array": array, "tensor": tensor, "buffer": interop.empty(COUNT, "float32")},
        **{"pool": interop.DeviceMemoryResource(), "empty": interop.empty, "wrap": interop.wrap},
        **{"as_cuda_array": numba.as_cuda_array, "torch_empty": torch.empty},
        **{"alloc": cupy.cuda.alloc, "current": cupy.cuda.get_current_stream},
        **{"ffi_wrap": tvm_ffi.from_dlpack, "ffi_tensor": tvm_ffi.from_dlpack(tensor)},
        **{"DeviceBuffer": rmm.DeviceBuffer, "rmm_pool": rmm.mr.CudaAsyncMemoryResource()},
        **{"core_pool": device.memory_resource, "core_stream": device.default_stream},
        "core_wrap": StridedMemoryView.from_dlpack,
    }


def compare(work, target, statements, names, rounds):
    contenders = {name: per_call(code, names, interop.drain) for name, code in statements.items()}
    return row(work, *list(statements)[:2], interleave(contenders, rounds), target)


def under(switch, sample):
    """The contender, with an allocator of its own switched in."""

    def switched():
        switch()
        return sample()

    return switched


def numba_managers(rounds):
    context = numba.current_context()
    rmm.mr.set_current_device_resource(rmm.mr.CudaAsyncMemoryResource())
    own, contenders = context.memory_manager, {}
    managers = {"interop": InteropNumbaManager(context=context), "Numba's own": own}
    managers["RMM's manager"] = RMMNumbaManager(context=context)
    for name, manager in managers.items():
        manager.initialize()

        def switch(manager=manager):
            context.memory_manager = manager

        switch()
        sample = per_call("make(262144, 'float32')", {"make": numba.device_array}, interop.drain)
        contenders[name] = under(switch, sample)
    times = interleave(contenders, rounds)
    context.memory_manager = own
    yield row("`numba.cuda.device_array`", "interop", "Numba's own", times, 0.33)
    yield row("`numba.cuda.device_array`", "interop", "RMM's manager", times, 1.0)


def cupy_allocators(rounds):
    switches = {
        "interop": lambda: interop.install(interop.DeviceMemoryResource(), libraries=["cupy"]),
        "CuPy's pool": interop.uninstall,
        "interop on torch's allocator": lambda: interop.install(libraries=["cupy"]),
    }
    contenders = {}
    for name, switch in switches.items():
        switch()
        sample = per_call("make(262144, 'float32')", {"make": cupy.empty}, interop.drain)
        contenders[name] = under(switch, sample)
    times = interleave(contenders, rounds)
    interop.uninstall()
    yield row("`cupy.empty` under `install`", "interop", "CuPy's pool", times, 1.0)
    times = times | {"interop": times["interop on torch's allocator"]}
    yield row("`cupy.empty` on torch's allocator", "interop", "CuPy's pool", times, 1.3)


def measure(rounds):
    names = namespace()
    for work, target, statements in CASES:
        yield compare(work, target, statements, names, rounds)
    yield from numba_managers(rounds)
    yield from cupy_allocators(rounds)
