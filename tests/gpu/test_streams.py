"""What is right in one library stays right: second streams, resizing and captures."""

import contextlib
import gc
import time

import pytest
from support import cuda, process
from support.cuda import SIZE, Latch
from support.threads import eventually, on_new_thread

import interop

cupy, torch = pytest.importorskip("cupy"), pytest.importorskip("torch")
numba, jax = pytest.importorskip("numba.cuda"), pytest.importorskip("jax")
with_control = pytest.mark.parametrize(
    "is_ours", [True, pytest.param(False, marks=pytest.mark.control)]
)


def ones():
    return torch.ones(SIZE, dtype=torch.uint8, device="cuda")


@pytest.mark.children
@pytest.mark.parametrize("setting", ["plain", "all", "others", "async", "safe", "deaf"])
def test_record_stream_in_every_form(setting):
    backend = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"} if setting == "async" else {}
    program = f"from programs import recorded; recorded.main({setting!r})  # Latch"
    process.run(program, quiet=False, **backend)


@with_control
@pytest.mark.parametrize("source", ["cupy", "view", "torch", "numba"])
@pytest.mark.parametrize("order", ["write, read", "read, write"])
def test_the_source_goes_on_safely_on_its_default_stream(is_ours, source, order):
    array = {"torch": ones, "numba": lambda: numba.to_device(ones().cpu().numpy())}.get(
        source, lambda: cupy.ones(SIZE, "uint8")
    )()
    address = array.__cuda_array_interface__["data"][0]
    if source == "torch":
        side = cuda.independent(lambda: cupy.cuda.Stream(non_blocking=True), 1)
        current, to, plain = side, "cupy", cupy.from_dlpack
    else:
        side = cuda.independent(torch.cuda.Stream, 1)
        current, to, plain = torch.cuda.stream(side), "torch", torch.as_tensor
    cuda.sync()
    with Latch(side), current:
        given = [array[:] if source == "view" else array]
        taken = interop.convert(given.pop(), to) if is_ours else plain(given.pop())
        if order == "write, read":
            cuda.write(side, address, 7)
            del taken
            seen, right = cuda.read(1, address), 7
        else:
            seen, right = cuda.read(side, address), 1
            del taken
            cuda.write(1, address, 7)
        cuda.becomes_idle(1, 0.05)
    cuda.sync()
    assert (seen[0] == right) == is_ours


@pytest.mark.parametrize("source", [ones, lambda: cupy.ones(SIZE, "uint8")], ids=["torch", "cupy"])
def test_a_dropped_source_holds_up_nothing(source):
    side = cuda.independent(lambda: cupy.cuda.Stream(non_blocking=True), 1)
    [source() for _ in "ab"], cuda.sync()
    with Latch(side):
        for made in (source, lambda: source().reshape(2, -1))[: 1 if source is ones else 2]:
            buffer = interop.wrap(made())
            with side:
                buffer.to_cupy()
            del buffer
        cuda.sync(1)


@pytest.mark.parametrize("to", ["cupy", "numba"])
def test_a_tensor_is_resized_only_after_its_share_and_never_under_its_reader(to):
    side = cuda.independent(lambda: cupy.cuda.Stream(non_blocking=True), 1)
    interop.convert(ones(), to), [ones() for _ in range(4)], cuda.sync(), interop.drain()
    with torch.cuda.stream(home := cuda.independent(torch.cuda.Stream, 1, side)):
        tensor, _ = ones(), [ones().fill_(9) for _ in range(4)]
        address = tensor.data_ptr()
        cuda.sync()
        with Latch(side), side:
            array = interop.convert(tensor, to)
            with pytest.raises(RuntimeError, match="not resizable"):
                tensor.untyped_storage().resize_(0)
            seen = cuda.read(side, address)
            del array
            tensor.untyped_storage().resize_(0)
            others = [ones().fill_(9) for _ in range(8)]
            cuda.sync(home)
    cuda.sync()
    assert (seen == 1).all() and others


@pytest.mark.children
@with_control
def test_safe_keeps_memory_that_leaves_a_tensor_for_as_long_as_its_view(is_ours):
    program = f"""
        import cupy, pytest, torch, interop
        from numba import cuda as numba
        interop.protect() if {is_ours} else None
        def swap(layer):
            layer.weight.data = torch.zeros(1, device="cuda")
        for take in (cupy.asarray, lambda weight: numba.as_cuda_array(weight)[1:]):
            for move in (torch.nn.Module.cpu, swap):
                before = torch.cuda.memory_allocated()
                layer = torch.nn.Linear(1024, 1024, False, "cuda").requires_grad_(False)
                array = take(layer.weight.fill_(1))
                if {is_ours}:
                    with pytest.raises(RuntimeError, match="not resizable"):
                        layer.weight.untyped_storage().resize_(0)
                move(layer)
                others = [torch.full((1 << 20,), 9.0, device="cuda") for _ in range(8)]
                values = array.get() if take is cupy.asarray else array.copy_to_host()
                assert values.max() == (1 if {is_ours} else 9)
                del array, others
                assert torch.cuda.memory_allocated() - before <= 512, (take, move)
    """
    process.run(program, quiet=False)


@pytest.mark.children
@with_control
def test_safe_has_as_cuda_array_wait_however_long_it_takes(is_ours):
    program = f"""
        import torch, interop
        from numba import cuda as numba
        from support import cuda
        interop.protect() if {is_ours} else None
        tensor = torch.zeros(cuda.SIZE, dtype=torch.uint8, device="cuda")
        cuda.prepare(), numba.as_cuda_array(tensor), cuda.sync()
        side = cuda.independent(torch.cuda.Stream, reader := interop.Stream())
        with torch.cuda.stream(side):
            cuda.Latch(side, patience=1.5), cuda.write(side, tensor.data_ptr(), 1)
            numba.as_cuda_array(tensor)
        seen = cuda.read(reader, tensor.data_ptr())
        cuda.sync()
        assert seen[0] == {is_ours}
    """
    process.run(program, quiet=False)


def test_this_driver_tells_of_every_capture():
    assert interop._native.intercepts_every_capture()


@contextlib.contextmanager
def capture_by_cuda_core():
    device = pytest.importorskip("cuda.core").Device()
    device.set_current()
    builder = device.create_graph_builder().begin_building("relaxed")
    yield int(builder.stream.handle)
    assert builder.end_building().complete()


@contextlib.contextmanager
def capture_by_the_runtime():
    """Past CuPy's own class, as a library in C++ would make it."""
    stream, runtime = cuda.RawStream(), cupy.cuda.runtime
    runtime.streamBeginCapture(stream.handle, runtime.streamCaptureModeRelaxed)
    yield stream.handle
    runtime.graphDestroy(runtime.streamEndCapture(stream.handle))


@pytest.mark.parametrize("capture", [capture_by_cuda_core, capture_by_the_runtime])
def test_a_capture_survives_a_hand_over_to_numba(capture):
    target = ones()
    array = interop.convert(cupy.ones(4), "numba")
    with capture() as stream:
        del array
        cuda.write(stream, target.data_ptr(), 1)
        time.sleep(0.1)  # several of the helper's rounds
        interop.drain()


@pytest.mark.parametrize("stream", [contextlib.nullcontext, cupy.cuda.Stream])
def test_a_loop_on_one_stream_takes_no_more_memory_however_slow_its_step(stream):
    pool, size = cupy.cuda.MemoryPool(), 32 << 20
    with cupy.cuda.using_allocator(pool.malloc), stream():
        handle = cupy.cuda.get_current_stream().ptr
        with torch.cuda.stream(torch.cuda.ExternalStream(handle) if handle else None):
            interop.convert(cupy.empty(size, "uint8"), "torch"), cuda.sync()
            with Latch(handle or 1):
                for _ in range(8):
                    interop.convert(cupy.empty(size, "uint8"), "torch")
    assert pool.total_bytes() == size


def test_what_a_finished_thread_gave_to_jax_comes_back_unasked():
    def work():
        jax.block_until_ready([interop.wrap(ones()).to_jax() for _ in range(64)])

    gc.collect(), interop.drain()
    before = torch.cuda.memory_allocated()
    on_new_thread(work)
    assert eventually(lambda: torch.cuda.memory_allocated() <= before, gc.collect)


@pytest.mark.children
def test_a_jax_array_may_end_while_a_stream_deletes_its_capsule():
    process.run(
        """
        import jax, torch, interop
        from jax._src.lib import _jax
        for _ in range(2000):
            array = jax.numpy.ones(1 << 20)
            copy = interop.convert(array, "torch")
            del array
            [interop.wrap(copy) and _jax.collect_garbage() for _ in range(10)]
        """,
        quiet=False,
    )
