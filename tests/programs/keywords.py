"""Makes every kind of hand-over with every keyword, with protect() and without, and compares.

keywords.py PART PARTS
"""

import itertools
import json
import os
import re
import sys
import warnings

import cupy
import jax
import jax.numpy as jnp
import numpy
import torch
from numba import cuda as numba

import interop


def base(dtype="float32"):
    return numpy.arange(24).reshape(4, 6).astype(dtype)


def tensor(dtype="float32"):
    return torch.from_numpy(base(dtype)).cuda()


def aligned():
    """JAX shares an array that starts at a multiple of 64 bytes, which NumPy leaves to chance."""
    return torch.tensor(base()).numpy()


def managed():
    with cupy.cuda.using_allocator(cupy.cuda.malloc_managed):
        return cupy.asarray(base())


class Subclass(torch.Tensor):
    pass


SOURCES = {
    "tensor": tensor,
    "transposed tensor": lambda: tensor().T,
    "sliced tensor": lambda: tensor()[1:, ::2],
    "broadcast tensor": lambda: tensor()[:1].expand(4, 6),
    "empty tensor": lambda: tensor()[:0],
    "scalar tensor": lambda: tensor()[1, 2],
    "int64 tensor": lambda: tensor("int64"),
    "bfloat16 tensor": lambda: tensor().bfloat16(),
    "conjugated tensor": lambda: tensor("complex64").conj(),
    "parameter": lambda: torch.nn.Parameter(tensor()),
    "subclass": lambda: tensor().as_subclass(Subclass),
    "sparse tensor": lambda: tensor().to_sparse(),
    "host tensor": lambda: tensor().cpu(),
    "pinned tensor": lambda: tensor().cpu().pin_memory(),
    "cupy": lambda: cupy.asarray(base()),
    "Fortran cupy": lambda: cupy.asarray(base(), order="F"),
    "sliced cupy": lambda: cupy.asarray(base())[1:, ::2],
    "bool cupy": lambda: cupy.asarray(base("bool")),
    "empty cupy": lambda: cupy.empty((0, 3), "float32"),
    "managed cupy": managed,
    "numba": lambda: numba.to_device(base()),
    "numba on a stream": lambda: numba.to_device(base(), numba.stream()),
    "jax": lambda: jnp.asarray(base()),
    "host jax": lambda: jax.device_put(base(), jax.devices("cpu")[0]),
    "numpy": aligned,
    "unaligned numpy": lambda: aligned()[1:],
}


@numba.jit
def first_element(out, array):
    out[0] = array[0, 0] + 1 if array.size else 0


def launch(array):
    if hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] in (1, 3):
        raise TypeError("Numba would give the kernel a host pointer")
    out = numba.device_array(1, "float32")
    first_element[1, 1](out, array)
    return out


def jax_from_dlpack(array, copy, platform):
    return jnp.from_dlpack(array, copy=copy, device=platform and jax.devices(platform)[0])


COPY, DEVICES = (None, True, False), (None, "cuda", "cpu")
CALLS = [
    (torch.from_dlpack, {"copy": COPY, "device": DEVICES}),
    (torch.as_tensor, {"dtype": (None, torch.float16), "device": DEVICES}),
    (torch.asarray, {"copy": COPY, "device": DEVICES[:2], "dtype": (None, torch.float16)}),
    (torch.asarray, {"requires_grad": (True,)}),
    (torch.tensor, {"device": DEVICES}),
    (cupy.from_dlpack, {"copy": COPY}),
    (cupy.from_dlpack, {"device": (0,)}),
    (cupy.asarray, {"dtype": (None, "float16"), "order": (None, "C", "F"), "copy": COPY}),
    (cupy.asarray, {"blocking": (True,)}),
    (cupy.array, {"copy": COPY, "ndmin": (0, 3), "subok": (False, True)}),
    (cupy.negative, {}),
    (numba.as_cuda_array, {"sync": (True, False)}),
    (launch, {}),
    (jax_from_dlpack, {"copy": COPY, "platform": (None, "gpu", "cpu")}),
    (jnp.asarray, {"copy": COPY, "dtype": (None, "float16")}),
    (jnp.array, {"copy": COPY, "ndmin": (0, 3)}),
    (numpy.from_dlpack, {"copy": COPY, "device": (None, "cpu")}),
]


def address(array):
    if isinstance(array, torch.Tensor):
        return 0 if array.is_sparse else array.data_ptr()
    if isinstance(array, jax.Array):
        return array.unsafe_buffer_pointer()
    if isinstance(array, numpy.ndarray):
        return array.ctypes.data
    return array.data.ptr if isinstance(array, cupy.ndarray) else array.device_ctypes_pointer.value


def values(array):
    if isinstance(array, torch.Tensor):
        return array.detach().to_dense().tolist()
    if hasattr(array, "copy_to_host"):
        return cupy.asarray(array).tobytes()
    return array.tolist()


def outcome(name, call, options):
    source = SOURCES[name]()
    torch.cuda.synchronize()
    jax.block_until_ready(source)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            result = call(source, **options)
            torch.cuda.synchronize()
            names = ("dtype", "shape", "strides", "device", "committed", "requires_grad")
            facts = [str(getattr(result, name, None)) for name in names]
            facts += (
                [result.stride()]
                if isinstance(result, torch.Tensor) and not result.is_sparse
                else []
            )
            seen = [type(result), facts, values(result), address(result) == address(source)]
        except Exception as error:
            torch.cuda.synchronize()  # ends the process if the GPU's context is lost
            seen = [type(error), re.sub(r"0x\w+|\d{6,}|/tmp/\S+", "", str(error))]
    return [*seen, [str(each.message) for each in warned if "interop" in str(each.message)]]


def cases(name):
    for index, (call, keywords) in enumerate(CALLS):
        for chosen in itertools.product(*keywords.values()):
            options = dict(zip(keywords, chosen, strict=True))
            yield f"call {index}, {call.__name__}({name}, {options})", call, options


def outcomes(names, protected):
    """In a child, since some calls end the process. Then another goes on with the next."""
    todo, seen = [(name, *case) for name in names for case in cases(name)], {}
    while todo:
        reader, writer = os.pipe()
        if not (child := os.fork()):
            if protected:
                interop.protect()
            try:
                for name, _, call, options in todo:
                    line = json.dumps(repr(outcome(name, call, options)))
                    os.write(writer, f"{line}\n".encode())
            finally:
                os._exit(0)
        os.close(writer)
        with open(reader) as lines:
            for line in lines:
                seen[todo.pop(0)[1]] = json.loads(line)
        os.waitpid(child, 0)
        if todo:
            name, title, call, _ = todo[0]
            seen[title] = "the process ends"
            print(title, "ends the process", "when protected" * protected, file=sys.stderr)
            todo = [case for case in todo if (case[0], case[2]) != (name, call)]
    return seen


if __name__ == "__main__":
    part, parts = map(int, sys.argv[1:])
    own, protected = (outcomes(list(SOURCES)[part::parts], each) for each in (False, True))
    for title, expected in own.items():
        if protected.get(title) != expected:
            print(f"{title}\n  own: {expected:.300}\n  now: {protected.get(title)!s:.300}")
    print(len(own), "calls,", sum("Error'>" not in each for each in own.values()), "with a result")
