"""Runs a JAX program on tensors: at once, or as an operator while torch is tracing."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import torch

from interop._convert.public import convert
from interop._native import wrap
from interop.adapters.bridges.programs import Halves, Mask, Program
from interop.adapters.jax.dtypes import enable_x64
from interop.adapters.torch import private
from interop.adapters.torch.dtypes import own_dtype
from interop.adapters.torch.op import PLAIN

_in_graphs: dict[str, Program] = {}
"""A compiled graph may run for as long as the process does."""


def _device_of(arrays: Sequence[Any]) -> Any:
    """A GPU if any tensor is on one, since torch lets numbers stay on the host."""
    devices = [each.device for each in arrays if isinstance(each, torch.Tensor)]
    return next((each for each in devices if each.type != "cpu"), devices[0])


def _in_jax(array: Any, device: Any) -> Any:
    if isinstance(array, jax.Array):
        return array
    if not isinstance(array, torch.Tensor):
        return convert(array, "jax", device=device)
    if private.is_in_old_vmap(array):
        raise NotImplementedError(
            "a JAX function cannot take the batched gradients of vectorize=True or "
            "is_grads_batched=True. Use torch.func.jacrev or torch.vmap"
        )
    tensor = array.detach().contiguous()
    if tensor.device != device or tensor.is_conj() or tensor.is_neg() or tensor.itemsize > 4:
        return convert(tensor, "jax", device=device)
    return wrap(tensor).to_jax(copy=None)


def _now(program: Program, arrays: Sequence[Any], count: int | None, needs: Mask) -> list[Any]:
    """torch's stream waits for the results, and so also for JAX to have read the inputs."""
    device = _device_of(arrays)
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "a JAX function cannot run inside a CUDA graph's capture, since JAX has its own streams"
        )
    with enable_x64(program.has_x64):
        inputs = [_in_jax(each, device) for each in arrays]
        results = program.compiled(*inputs)
    if not results:
        jax.effects_barrier()
    made = [wrap(each).to_torch() for each in results[:count]]
    return [*made, *itertools.compress(inputs, needs), *results[len(made) :]]


@torch.library.custom_op(
    "interop::bridge",
    mutates_args=(),
    schema="(Tensor[] inputs, str program) -> Tensor[]",
    tags=(torch.Tag.cudagraph_unsafe,),
)
def _operator(inputs: list[Any], program: str) -> list[Any]:
    if program not in _in_graphs:
        raise RuntimeError("this graph calls a JAX function of another process. Trace it again")
    return _now(_in_graphs[program], inputs, None, ())


@_operator.register_fake
def _(inputs: list[Any], program: str) -> list[Any]:
    device, results = _device_of(inputs), _in_graphs[program].results
    return [torch.empty(each.shape, dtype=own_dtype(each.dtype), device=device) for each in results]


def _is_traced(arrays: Sequence[Any]) -> bool:
    return all(isinstance(each, torch.Tensor) for each in arrays) and (
        private.dispatch_modes() or any(type(each) not in PLAIN or each.is_meta for each in arrays)
    )


def run_forward(halves: Halves, arrays: Sequence[Any], count: int) -> list[Any]:
    """The `count` results, and then what the backward pass needs, left in JAX if it can be."""
    if not _is_traced(arrays):
        return _now(halves.forward, arrays, count, halves.needs)
    made = run(halves.forward, arrays)
    return [*made[:count], *itertools.compress(arrays, halves.needs), *made[count:]]


def run(program: Program, arrays: Sequence[Any]) -> list[Any]:
    if not _is_traced(arrays):
        return _now(program, arrays, None, ())
    # Inductor's cache on disk goes by a graph's calls, and not by what they return.
    name = " ".join([str(program.number), *(each.str_short() for each in program.results)])
    _in_graphs[name] = program
    return torch.ops.interop.bridge([each.detach() for each in arrays], name)
