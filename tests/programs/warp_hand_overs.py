"""Races between Warp and torch or CuPy, plain or under protect(). It needs Warp and a GPU.

Run `python warp_hand_overs.py plain` or `safe`, with tests/ and tests/support/warp_adapter on the
path. Each line says whether the consumer read the right bytes.
"""

import sys
import types

import cupy
import torch
import warp
from support import cuda
from support.cuda import SIZE, Latch

import interop

if sys.argv[1] == "safe":
    interop.protect()
warp.init()
home = warp.get_stream("cuda:0")
cuda.prepare()
side = cuda.independent(torch.cuda.Stream, home.cuda_stream)


def filled(value):
    return warp.full(SIZE, value, dtype=warp.uint8, device="cuda:0")


def address(array):
    return array.data_ptr() if isinstance(array, torch.Tensor) else array.data.ptr


def from_warp(take):
    array = filled(0)
    cuda.sync()
    with Latch(home.cuda_stream, patience=20):
        cuda.write(home.cuda_stream, array.ptr, 1)
        taken = take(array)
        early = cuda.read(side, address(taken))
        cuda.becomes_idle(side, 0.2)
    cuda.sync()
    with Latch(side, patience=20):
        late = cuda.read(side, address(taken))
        del array, taken
        others = [filled(2) for _ in range(8)]
        cuda.becomes_idle(home.cuda_stream, 0.2)
    cuda.sync()
    del others
    return types.SimpleNamespace(written=early[0] == 1, kept=late[0] == 1)


def to_warp(take):
    tensor = torch.zeros(SIZE, dtype=torch.uint8, device="cuda")
    cuda.sync()
    with Latch(side, patience=20):
        cuda.write(side, tensor.data_ptr(), 1)
        taken = take(tensor)
        early = cuda.read(home.cuda_stream, taken.ptr)
        cuda.becomes_idle(home.cuda_stream, 0.2)
    cuda.sync()
    with Latch(home.cuda_stream, patience=20):
        late = cuda.read(home.cuda_stream, taken.ptr)
        del tensor, taken
        others = [torch.full((SIZE,), 2, dtype=torch.uint8, device="cuda") for _ in range(8)]
        cuda.becomes_idle(side, 0.2)
    cuda.sync()
    del others
    return types.SimpleNamespace(written=early[0] == 1, kept=late[0] == 1)


ROUTES = {
    "torch.from_dlpack": (from_warp, torch.from_dlpack),
    "torch.as_tensor": (from_warp, lambda array: torch.as_tensor(array, device="cuda")),
    "warp.to_torch": (from_warp, warp.to_torch),
    "cupy.asarray": (from_warp, cupy.asarray),
    "warp.from_dlpack": (to_warp, warp.from_dlpack),
    "warp.array": (to_warp, lambda tensor: warp.array(tensor, dtype=warp.uint8, copy=False)),
}

with torch.cuda.stream(side), cupy.cuda.Stream.from_external(side):
    # Loading a kernel would wait for a latch.
    [filled(2) for _ in range(8)], torch.full((SIZE,), 2, dtype=torch.uint8, device="cuda")
    for name, (race, take) in ROUTES.items():
        print(name, *(f"{key}={bool(value)}" for key, value in vars(race(take)).items()))
