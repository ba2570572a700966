"""Programs that are right without interop, and have to stay so.

unchanged.py plain|safe|wrap [NAME...]
"""

import contextlib
import copy
import gc
import pickle
import sys
import traceback
import warnings

import cupy
import jax
import torch
from numba import cuda as numba
from support import cuda
from support.cuda import SIZE, Latch
from support.threads import on_new_thread

import interop

MODE, BLOCK = sys.argv[1], 64 << 20
PROGRAMS = []
program = PROGRAMS.append
if MODE == "wrap":
    TO_CUPY = [lambda x: interop.wrap(x).to_cupy()]
    TO_TORCH = [lambda x: interop.wrap(x).to_torch()]
    TO_NUMBA = [lambda x: interop.wrap(x).to_numba()]
else:
    TO_CUPY = [cupy.from_dlpack, cupy.asarray]
    TO_TORCH = [torch.from_dlpack, torch.as_tensor]
    TO_NUMBA = [numba.as_cuda_array]


def tensor(size=BLOCK):
    return torch.ones(size, dtype=torch.uint8, device="cuda")


def cupy_stream():
    return cuda.independent(lambda: cupy.cuda.Stream(non_blocking=True), 1)


def empty_torch():
    cuda.sync(), gc.collect(), interop.drain(), torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


@program
def managed_and_mapped_arrays_are_shared():
    for make in (numba.managed_array, numba.mapped_array):
        array = make(4, "float32")
        array[:] = 1
        taken = TO_CUPY[-1](array)
        taken += 1
        cuda.sync()
        assert array.tolist() == [2] * 4
        assert TO_NUMBA[0](array).copy_to_host().tolist() == [2] * 4
        assert TO_TORCH[-1](numba.as_cuda_array(array)).tolist() == [2] * 4


@program
def jax_donates_what_the_program_has_waited_for():
    step = jax.jit(lambda x: x + 1, donate_argnums=0)

    def train(take, stream):
        cuda.prepare()
        x = step(jax.numpy.zeros(1024))
        for turn in range(50):
            x.block_until_ready()
            with stream() as current:
                Latch(current or 1, patience=0.002)
                assert take(x).sum().item() == 1024 * (turn + 1)
            old, x = x, step(x)
            assert old.is_deleted()

    for run in (lambda *call: train(*call), lambda *call: on_new_thread(train, *call)):
        run(TO_TORCH[0], contextlib.nullcontext)
        for take in TO_CUPY:
            run(take, lambda: cupy.cuda.Stream(non_blocking=True))


@program
def a_tensor_from_a_side_stream_with_a_slow_reader():
    side, default = torch.cuda.Stream(), torch.cuda.default_stream()
    for take in TO_CUPY:
        before = empty_torch()
        for _ in range(100):
            with torch.cuda.stream(side):
                made = tensor()
            default.wait_stream(side)
            Latch(1, patience=0.003)
            cuda.read(1, take(made).data.ptr)
            side.wait_stream(default)
            del made
        blocks = (torch.cuda.memory_reserved() - before) / BLOCK
        assert blocks <= (1 if MODE == "plain" else 3), blocks


@program
def a_tensor_that_was_waited_for_fits_under_a_cap():
    size, stream, total = 8 * BLOCK, cupy_stream(), torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((empty_torch() + 1.5 * size) / total)
    try:
        for take in TO_CUPY + TO_NUMBA:
            for dropped_first in (0, 1) * 3:
                both = [tensor(size)]
                cuda.sync()
                with stream:
                    both.append(take(both[0]))
                Latch(stream, patience=0.005)
                del both[dropped_first], both[0]
                stream.synchronize()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@program
def a_stream_that_cupy_made_keeps_a_tensor_from_reuse():
    stream = cupy_stream()
    for take in TO_CUPY + TO_NUMBA:
        for size in (SIZE, BLOCK):
            empty_torch()
            [tensor(size) for _ in range(2)]
            made = tensor(size)
            cuda.sync()
            with stream:
                taken = take(made)
            with Latch(stream):
                seen = cuda.read(stream, made.data_ptr())
                del made, taken
                again = [torch.empty(size, dtype=torch.uint8, device="cuda") for _ in range(2)]
                [cuda.write(1, each.data_ptr(), 9) for each in again], cuda.sync(1)
            cuda.sync()
            assert (seen == (9 if MODE == "plain" else 1)).all(), (take, size)
            del again


@program
def hand_overs_beside_a_kernel_that_waits_for_the_host():
    side = cuda.independent(torch.cuda.Stream, 1)
    rows = numba.device_array((6, BLOCK), "uint8", stream=numba.legacy_default_stream())
    cases = [(tensor, take) for take in TO_CUPY + TO_NUMBA]
    cases += [(lambda: cupy.ones(BLOCK, "uint8"), take) for take in TO_TORCH]
    for make, take in cases:
        [take(make()) for _ in range(8)], cuda.sync(), interop.drain()
        with warnings.catch_warnings(record=True) as warned, Latch(side, patience=10):
            warnings.simplefilter("always")
            for _ in range(6):
                with torch.cuda.stream(None if make is tensor else side):
                    take(make())
                cuda.sync(1)
        assert len(warned) <= (MODE != "plain"), warned
    cuda.sync(), interop.drain()
    with Latch(side), torch.cuda.stream(side):
        for index in range(6):
            TO_TORCH[-1](rows[index])


@program
def a_tensor_that_was_handed_over_can_be_swapped_moved_and_saved():
    for take in TO_CUPY[-1:] + TO_NUMBA:
        first, second = torch.zeros(4, device="cuda"), torch.ones(4, device="cuda")
        size = len(pickle.dumps(first))
        take(first)
        assert len(pickle.dumps(first)) == size and type(vars(copy.deepcopy(first))) is dict
        torch.utils.swap_tensors(first, second)
        assert TO_CUPY[-1](first).sum() == 4 and not second.any()
        before = torch.cuda.memory_allocated()
        for move in (torch.nn.Module.cpu, torch.nn.Module.half):
            layer = torch.nn.Linear(4096, 4096, bias=False, device="cuda").requires_grad_(False)
            take(layer.weight)
            move(layer)
            kept = layer.weight.nbytes * layer.weight.is_cuda
            assert torch.cuda.memory_allocated() - before <= kept
            del layer


@program
def memory_that_leaves_a_live_tensor_outlasts_its_reader():
    stream = cupy_stream()
    for leave in ("data", "cycle"):
        empty_torch()
        made, other = tensor(), tensor(8)
        cuda.sync()
        with stream:
            TO_CUPY[-1](made) if MODE != "wrap" else (taken := TO_CUPY[0](made))
        Latch(stream, patience=0.5)
        seen, taken = cuda.read(stream, made.data_ptr()), None
        if leave == "data":
            made.data = other
        else:
            made.itself, made = made, taken
            gc.collect(1)
        again = tensor().fill_(9)
        cuda.sync()
        assert MODE == "plain" or (seen == 1).all()
        del again


class ExportOnly(torch.Tensor):
    """Like ReadOnlyTensorWrapper, it knows the methods that it allows from before protect()."""

    allowed = frozenset({torch.Tensor.__dlpack__, torch.Tensor.__dlpack_device__})

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function not in cls.allowed:
            raise RuntimeError(f"{function} is not allowed")
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))


@program
def every_way_to_ask_for_a_capsule_is_protected():
    def with_grad():
        return torch.ones(SIZE // 4, device="cuda", requires_grad=True) * 7

    def sevens():
        return with_grad().detach()

    to_dlpack, stream = torch.utils.dlpack.to_dlpack, cupy_stream()

    def take_view(tensor):
        return cupy.from_dlpack(tensor.as_subclass(ExportOnly))

    for make, take in (
        (sevens, lambda t: cupy.from_dlpack(to_dlpack(data=t))),
        (with_grad, lambda t: cupy.from_dlpack(to_dlpack(t))),
        (sevens, take_view),
    ):
        if MODE == "wrap":
            return
        empty_torch()
        [torch.zeros(SIZE // 4, device="cuda") for _ in range(8)]
        made = make()
        cuda.sync()
        with stream:
            taken = take(made)
        with Latch(stream):
            seen = cuda.read(stream, taken.data.ptr)
            del made, taken
            again = [torch.zeros(SIZE // 4, device="cuda") for _ in range(8)]
            # A view keeps its base, which may be the program's, so the default stream waits.
            if MODE == "plain" or take is not take_view:
                cuda.sync(1)
        cuda.sync()
        assert (seen.view("float32") == (0 if MODE == "plain" else 7)).all()
        del again


if __name__ == "__main__":
    if MODE == "safe":
        interop.protect()
    warnings.simplefilter("error", RuntimeWarning)
    cuda.prepare()
    [cuda.RawStream() for _ in range(256)]  # making room for more would wait for a latch
    for each in PROGRAMS:
        if each.__name__ in sys.argv[2:] or not sys.argv[2:]:
            try:
                each()
                print("passed", each.__name__, flush=True)
            except Exception:
                print("FAILED", each.__name__, traceback.format_exc(), flush=True)
