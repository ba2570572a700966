"""Every private name of torch's that we use, with what happens when it is gone."""

import torch

from interop import _native
from interop._registry.private import PrivateNames, attribute_name, set_by_init

_table = PrivateNames("torch", torch.__version__)
_HAS_CUDA = torch.version.cuda is not None

# Tensors.
fake_tensor = _table.or_slower("torch._subclasses:FakeTensor", ())
is_transformed = _table.or_slower(
    "torch:_C._functorch.is_functorch_wrapped_tensor",
    lambda tensor: torch.func.debug_unwrap(tensor, recurse=False) is not tensor,
)
is_zero_tensor = _table.or_slower(
    "torch:Tensor._is_zerotensor",
    lambda tensor: type(tensor) is torch.Tensor and tensor.numel() and not tensor.data_ptr(),
)
without_overrides = _table.or_error(
    "torch:_C.DisableTorchFunction", loss="the hand-overs of its tensors cannot be followed"
)
negated_view = _table.or_error(
    "torch:Tensor._neg_view", loss="the hand-over of a lazily negated tensor cannot be followed"
)
storage_address = _table.or_error(
    "torch:UntypedStorage._cdata",
    loss="a shared tensor cannot be kept from being resized",
    find=attribute_name,
)


def _intercept_record_stream(path: str) -> None:
    if _HAS_CUDA and not _native.intercept_record_stream():
        raise AttributeError(path)


# Streams.
_RECORD_STREAM = "c10::cuda::CUDAAllocator::recordStream"
current_raw_stream = _table.or_slower(
    "torch:_C._cuda_getCurrentRawStream",
    lambda device: torch.cuda.current_stream(device).cuda_stream,
    applies=_HAS_CUDA,
)
# Without it, every DLPack tensor takes the fence.
_table.or_slower(_RECORD_STREAM, None, find=_intercept_record_stream, applies=_HAS_CUDA)

# Its allocator. Without the first, we hold a wrapped tensor's memory ourselves.
owns_storage = _table.or_slower("torch:_C._has_Standard_Deleter", None, applies=_HAS_CUDA)
# The public ones spend microseconds on switching to the device and back.
current_device = _table.or_slower(
    "torch:_C._cuda_getDevice", torch.cuda.current_device, applies=_HAS_CUDA
)
allocate = _table.or_slower(
    "torch:_C._cuda_cudaCachingAllocator_raw_alloc",
    lambda size, stream: torch.cuda.caching_allocator_alloc(size, None, stream),
    applies=_HAS_CUDA,
)
deallocate = _table.or_slower(
    "torch:_C._cuda_cudaCachingAllocator_raw_delete",
    torch.cuda.caching_allocator_delete,
    applies=_HAS_CUDA,
)
custom_allocator = _table.or_error(
    "torch:_C._cuda_customAllocator", loss="it cannot allocate from interop", applies=_HAS_CUDA
)
replacing_allocator = _table.or_error(
    "torch:cuda.memory._CUDAAllocator",
    "torch:_C._CUDAPluggableAllocator.set_record_stream_fn",
    "torch:_C._CUDAPluggableAllocator.set_reset_fn",
    loss="install() cannot replace its allocator",
    applies=_HAS_CUDA,
)
when_cuda_starts = _table.or_off(
    "torch:cuda._lazy_call", loss="a limit and tracking leave out its own allocator"
)
history = _table.or_off(
    "torch:_C._cuda_isHistoryEnabled",
    "torch:cuda.memory._record_memory_history",
    loss="report() has no lines for the tensors in its own allocator",
    applies=_HAS_CUDA,
)
STATISTICS = (
    "_cuda_memoryStats",
    "_cuda_resetPeakMemoryStats",
    "_cuda_resetAccumulatedMemoryStats",
    "_cuda_setMemoryFraction",
    "_cuda_getMemoryFraction",
)
statistics = _table.or_off(
    "torch:_C",
    *(f"torch:_C.{name}" for name in STATISTICS),
    loss="its memory statistics and limit do not work under install()",
    applies=_HAS_CUDA,
)

open_shared = _table.or_error(
    "torch:UntypedStorage._new_shared_cuda",
    loss="a tensor from another process cannot be kept for its readers",
)
shared_storages = _table.or_off(
    "torch.multiprocessing.reductions:shared_cache",
    loss="a tensor from another process may stay with its sender if this one ends",
    applies=_HAS_CUDA,
)

# Containers and loaders.
pytrees = _table.or_off("torch.utils._pytree:", loss="its registered containers are plain objects")
next_index = _table.or_slower(
    "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter._try_put_index",
    None,
    find=attribute_name,
)
collate_rules = _table.or_slower("torch.utils.data._utils.collate:default_collate_fn_map", None)
collate_tensors = _table.or_slower("torch.utils.data._utils.collate:collate_tensor_fn", None)
make_iterator = _table.or_slower(
    "torch.utils.data:DataLoader._get_iterator", None, find=attribute_name
)

# Ops. Where we cannot tell, we take it that something is tracing or differentiating.
dispatch_modes = _table.or_slower("torch:_C._len_torch_dispatch_stack", lambda: 1)
are_transforms_on = _table.or_slower("torch:_C._are_functorch_transforms_active", lambda: True)
is_tracing = _table.or_slower("torch:_C._is_tracing", torch.jit.is_tracing)
is_in_old_vmap = _table.or_slower("torch:_C._functorch.is_legacy_batchedtensor", lambda _: True)
forward_level = _table.or_slower(
    "torch.autograd.forward_ad:_current_level", None, find=attribute_name
)
ordered_effect = _table.or_error(
    "torch._library.effects:EffectType.ORDERED",
    loss="an op that has no outputs and writes nothing cannot be traced",
)
_NO_COUNT = "a write to a read-only input of an op or a bridge cannot be noticed"
version = _table.or_error("torch:Tensor._version", loss=_NO_COUNT, find=attribute_name)
counting_writes = _table.or_off(
    "torch:_C._SetExcludeDispatchKeyGuard", "torch:_C.DispatchKey.ADInplaceOrView", loss=_NO_COUNT
)
COMPILER = "torch._dynamo"
allow_in_graph = _table.or_off(
    f"{COMPILER}:allow_in_graph", loss="torch.compile cannot keep an op in its graph"
)
nonstrict_trace = _table.or_off(
    f"{COMPILER}:nonstrict_trace", loss="torch.compile cannot keep a JAX function in its graph"
)
LOADER = "torch._export.serde.serialize"
model_reader = _table.or_off(
    f"{LOADER}:GraphModuleDeserializer",
    f"{LOADER}:GraphModuleDeserializer.deserialize_node",
    loss="an exported model loads only after its ops' torch_op(), and one with old names never",
)

# A torch function under JAX.
_NO_BRIDGE = "bridge() cannot run one of its functions under JAX"
dispatch_mode = _table.or_error("torch.utils._python_dispatch:TorchDispatchMode", loss=_NO_BRIDGE)
fake_mode = _table.or_error("torch._subclasses:FakeTensorMode", loss=_NO_BRIDGE)
without_subclasses = _table.or_error("torch:_C.DisableTorchFunctionSubclass", loss=_NO_BRIDGE)
schema = _table.or_error("torch._ops:OpOverload._schema", loss=_NO_BRIDGE, find=set_by_init)

# The checker, which lists these as unseen. check.py verifies what it uses of torch's C++.
schemas = _table.or_error(
    "torch:_C._jit_get_all_schemas", loss="the checker cannot tell its reads from its writes"
)
tensor_address = _table.or_error(
    "torch:Tensor._cdata", loss="the checker cannot find its operands", find=attribute_name
)
profiler_start = _table.or_error(
    "torch.autograd.profiler:profile._prepare_trace",
    loss="the checker cannot tell whether its profiler ran",
    find=attribute_name,
)
run_backward = _table.or_error(
    "torch.autograd:_engine_run_backward", loss="the checker may name the wrong line"
)
GRAPH_TREES = "torch._inductor.cudagraph_trees"
graph_recording = _table.or_error(
    f"{GRAPH_TREES}:CUDAGraphNode",
    f"{GRAPH_TREES}:CUDAGraphNode._record",
    loss="the checker may take its graphs for stale",
)


def tables() -> list[PrivateNames]:
    return [_table]
