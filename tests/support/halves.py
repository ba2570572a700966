"""A training step of two equal halves, each of which is there in torch and in JAX."""

import jax
import torch

import interop


def in_torch(weights, x):
    for weight in weights:
        x = torch.tanh(x @ weight)
    return x


def in_jax(weights, x):
    for weight in weights:
        x = jax.numpy.tanh(jax.numpy.matmul(x, weight, precision="highest"))
    return x


def steps(device, rows, width, layers=4):
    """Each gives the gradients of its weights and its input, and does not wait for them."""
    shapes = [(width, width)] * 2 * layers + [(rows, width)]
    tensors = [
        (torch.randn(shape, device=device) / width**0.5).requires_grad_() for shape in shapes
    ]
    arrays = interop.convert(tensors, "jax", copy=True)

    def chain(functions, values):
        *weights, x = values
        for at, function in enumerate(functions):
            x = function(weights[at * layers : (at + 1) * layers], x)
        return (x * x).sum()

    def from_torch(*functions):
        some = [*tensors[: len(functions) * layers], tensors[-1]]
        return lambda: torch.autograd.grad(chain(functions, some), some)

    def from_jax(*functions):
        some = [*arrays[: len(functions) * layers], arrays[-1]]
        gradients = jax.jit(jax.grad(lambda values: chain(functions, values)))
        return lambda: gradients(some)

    return {
        "torch's half": from_torch(in_torch),
        "JAX's half": from_jax(in_jax),
        "all in torch": from_torch(in_torch, in_torch),
        "JAX in torch": from_torch(in_torch, interop.bridge(jax.jit(in_jax), "jax")),
        "torch in JAX": from_jax(interop.bridge(in_torch, "torch"), in_jax),
    }
