"""Runs a JAX program on tensors: at once, or as an operator while torch is tracing."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import torch

from interop._bridge import calls
from interop._bridge.live import Live
from interop._bridge.programs import Mask, Program
from interop._native import wrap
from interop.adapters.jax.dtypes import enable_x64
from interop.adapters.torch import private
from interop.adapters.torch.dtypes import own_dtype
from interop.adapters.torch.ops.calling import PLAIN

NUMBERS = bool, int, float, complex
_AS_IT_IS = contextlib.nullcontext()
_in_graphs: dict[str, Program | Live] = {}
"""A compiled graph may run for as long as the process does."""


def x64_mode(is_on: bool) -> Any:
    return _AS_IT_IS if is_on == jax.config.jax_enable_x64 else enable_x64(is_on)


def device_of(arrays: Sequence[Any]) -> Any:
    """Chooses a GPU if any tensor is on one, since torch lets numbers stay on the host."""
    devices = [each.device for each in arrays if isinstance(each, torch.Tensor)]
    return next((each for each in devices if each.type != "cpu"), devices[0])


def _shared(tensor: Any, device: Any) -> Any:
    """Shares a tensor with JAX, or gives None if JAX cannot read it as it is."""
    if tensor.device != device or tensor.is_conj() or tensor.is_neg():
        return None
    if tensor.itemsize > 4 and not jax.config.jax_enable_x64 and not tensor.is_complex():
        return None
    buffer = wrap(tensor.detach().contiguous())
    return buffer.to_jax(copy=None) if buffer.is_device_accessible == tensor.is_cuda else None


def in_jax(arrays: Sequence[Any], device: Any, may_share: bool) -> list[Any]:
    """Gives the arrays as JAX's.

    A live function may keep or donate its arrays, and so gets copies.
    """
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "a JAX function cannot run inside a CUDA graph's capture, since JAX has its own streams"
        )
    made = []
    for array in arrays:
        if not isinstance(array, torch.Tensor):
            made.append(array if isinstance(array, jax.Array) or type(array) in NUMBERS else None)
        elif private.is_in_old_vmap(array):
            raise NotImplementedError(
                "a JAX function cannot take the batched gradients of vectorize=True or "
                "is_grads_batched=True. Use torch.func.jacrev or torch.vmap"
            )
        else:
            made.append(_shared(array, device) if may_share else None)
    if left := [at for at, each in enumerate(made) if each is None]:
        for at, copy in zip(
            left, calls.copies([arrays[at] for at in left], "jax", device), strict=True
        ):
            made[at] = copy
    return made


def in_torch(results: list[Any], device: Any, may_share: bool) -> list[Any]:
    """Gives the results as tensors.

    torch's stream waits for the results, and so also for JAX to have read the inputs.
    """
    if not results:
        jax.effects_barrier()
    if may_share:
        return [wrap(each).to_torch() for each in results]
    return calls.copies(results, "torch", device)


def _once(program: Program | Live, arrays: Sequence[Any], count: int | None, needs: Mask) -> Any:
    device, may_share = device_of(arrays), not program.is_live
    with x64_mode(program.has_x64):
        inputs = in_jax(arrays, device, may_share)
        results = program.compiled(*inputs)
    made = in_torch(results[:count], device, may_share)
    return [*made, *itertools.compress(inputs, needs), *results[len(made) :]]


def _now(program: Program | Live, arrays: Sequence[Any], count: int | None, needs: Mask) -> Any:
    """Runs the program at once.

    XLA keeps a CUDA graph, in which CUDA will not point a copy at another kind of memory. An input
    can be torch's in one call, and JAX's in the next.
    """
    try:
        return _once(program, arrays, count, needs)
    except (BufferError, RuntimeError) as error:
        if isinstance(program, Live) or "memcpy D2D node" not in str(error):
            raise
        program.stop_using_graphs()
    return _once(program, arrays, count, needs)


@torch.library.custom_op(
    "interop::bridge",
    mutates_args=(),
    schema="(Tensor[] inputs, str program) -> Tensor[]",
    tags=(torch.Tag.cudagraph_unsafe,),
)
def _operator(inputs: list[Any], program: str) -> list[Any]:
    if program not in _in_graphs:
        raise RuntimeError("this graph calls a JAX function of another process. Trace it again")
    made, expected = _now(_in_graphs[program], inputs, None, ()), _in_graphs[program].results
    if [(x.shape, x.dtype) for x in made] != [(x.shape, own_dtype(x.dtype)) for x in expected]:
        raise RuntimeError(
            "a JAX function gave other shapes or dtypes than when torch compiled it. "
            "Pass what changed them as an argument"
        )
    return made


@_operator.register_fake
def _(inputs: list[Any], program: str) -> list[Any]:
    device, results = device_of(inputs), _in_graphs[program].results
    return [torch.empty(each.shape, dtype=own_dtype(each.dtype), device=device) for each in results]


def _hides_values(array: Any) -> bool:
    if type(array) in PLAIN:
        return array.is_meta
    plain = torch.Tensor.__torch_dispatch__
    return isinstance(array, torch.Tensor) and type(array).__torch_dispatch__ is not plain


def is_traced(arrays: Sequence[Any]) -> bool:
    """Whether torch is recording a graph, or the tensors have no values that we can read."""
    if any(map(_hides_values, arrays)):
        return True
    if not private.dispatch_modes():
        return False
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return torch.compiler.is_compiling() or get_proxy_mode() is not None


def _needs_operator(arrays: Sequence[Any]) -> bool:
    return is_traced(arrays) and all(isinstance(each, torch.Tensor) for each in arrays)


def run_forward(program: Program, wanted: Mask, arrays: Sequence[Any]) -> tuple[Any, Any]:
    """Gives the results, and what the backward pass needs, left in JAX if it can be."""
    halves, count = program.halves(wanted), len(program.results)
    if not _needs_operator(arrays):
        made = _now(halves.forward, arrays, count, halves.needs)
        return made[:count], made[count:]
    made = run(halves.forward, arrays)
    return made[:count], [*itertools.compress(arrays, halves.needs), *made[count:]]


def run(program: Program | Live, arrays: Sequence[Any]) -> list[Any]:
    if not _needs_operator(arrays):
        return _now(program, arrays, None, ())
    # Inductor's cache on disk goes by a graph's calls, and not by what they return.
    name = " ".join([str(len(_in_graphs)), *(f"{x.dtype}{x.shape}" for x in program.results)])
    _in_graphs[name] = program
    return torch.ops.interop.bridge([each.detach() for each in arrays], name)
