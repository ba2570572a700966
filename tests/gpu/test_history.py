"""Promise 8 with the real libraries."""

import numpy as np
import pytest
from support import cuda, process
from support.cuda import SIZE, Latch
from support.libraries import cupy, numba, torch

import interop

MAKERS = {
    "cupy": lambda: cupy.zeros(SIZE, "uint8"),
    "torch": lambda: torch.zeros(SIZE, dtype=torch.uint8, device="cuda"),
    "numba": lambda: numba.to_device(np.zeros(SIZE, "uint8")),
    "ours": lambda: interop.wrap(cupy.zeros(SIZE, "uint8")).to_torch(),
}


def side_stream():
    return cuda.independent(torch.cuda.Stream, 1)


@pytest.mark.parametrize("owner", MAKERS)
@pytest.mark.parametrize("kept", [True, False])
@pytest.mark.parametrize("wrapped_under", ["the default stream", "that stream"])
def test_a_second_wrap_sees_a_write_through_the_first(owner, kept, wrapped_under):
    array, side = MAKERS[owner](), side_stream()
    cuda.sync()
    with torch.cuda.stream(side if wrapped_under == "that stream" else None):
        tensor = interop.wrap(array).to_torch(stream=side)
    Latch(side, patience=0.1)
    cuda.write(side, tensor.data_ptr(), 7)
    tensor = tensor if kept else None
    assert (np.array(interop.wrap(array)) == 7).all()


@pytest.mark.control
def test_control_the_libraries_alone_do_not():
    array, side = MAKERS["cupy"](), side_stream()
    with torch.cuda.stream(side), Latch(side):
        cuda.write(side, torch.from_dlpack(array).data_ptr(), 7)
        assert not array.get().any()
    cuda.sync()


def test_the_first_buffer_sees_what_is_written_after_a_move():
    first, side = interop.wrap(MAKERS["cupy"]()), side_stream()
    moved = interop.wrap(first.to_torch()).to_torch(stream=side)
    Latch(side, patience=0.1)
    cuda.write(side, moved.data_ptr(), 7)
    assert (np.array(first) == 7).all()


@pytest.mark.parametrize("owner", ["cupy", "torch", "numba"])
def test_a_source_may_be_overwritten_as_soon_as_the_copy_returns(owner):
    array, side = MAKERS[owner](), side_stream()
    target, address = interop.empty(SIZE, "uint8", stream=side), interop.wrap(array).handle
    Latch(side, patience=0.1)
    target.copy_from(array)
    cuda.write(1, address, 9)
    assert not np.array(target).any()


def test_a_pinned_tensor_is_wrapped_on_torchs_current_stream():
    source, side = torch.full((SIZE,), 7, dtype=torch.uint8, device="cuda"), side_stream()
    pinned = torch.zeros(SIZE, dtype=torch.uint8).pin_memory()
    cuda.sync()
    with torch.cuda.stream(side):
        Latch(side, patience=0.1)
        pinned.copy_(source, non_blocking=True)
        buffer = interop.wrap(pinned)
    assert not pinned.any()
    assert buffer.deallocation_stream.handle == side.cuda_stream and (buffer.to_numpy() == 7).all()


def test_a_write_waits_for_jaxs_reads():
    import jax

    add, gate = jax.jit(lambda array, zero: array + zero), interop.Stream()
    buffer, zero = interop.empty(SIZE, "uint8"), interop.empty((), "uint8", stream=gate)
    buffer.fill(1), zero.fill(0)
    add(buffer.to_jax(), zero.to_jax()).block_until_ready()
    Latch(gate, patience=0.2)
    result = add(buffer.to_jax(), zero.to_jax())
    buffer.fill(2)
    assert (np.asarray(result) == 1).all()


@pytest.mark.children
def test_a_torch_stream_made_before_the_first_tensor_is_recognised():
    process.run("""
        import torch, interop
        from support import cuda
        stream = torch.cuda.Stream()
        assert interop.empty(8, "u1", stream=stream).deallocation_stream.handle == stream.cuda_stream
        external = torch.cuda.ExternalStream((raw := cuda.RawStream()).handle)
        assert interop.empty(8, "u1", stream=external).deallocation_stream.handle == 1
    """)


def test_cupy_takes_a_buffer_that_the_interface_cannot_describe():
    buffer = interop.wrap(torch.full((4,), 3, dtype=torch.bfloat16, device="cuda"))
    array = cupy.asarray(buffer)
    assert not hasattr(buffer, "__cuda_array_interface__")
    assert array.data.ptr == buffer.handle and array.get().tolist() == [3] * 4
    assert cupy.asarray(interop.wrap(np.arange(3))).tolist() == [0, 1, 2]


def test_an_export_from_a_stream_that_torch_or_cupy_captures():
    for library in ("torch", "cupy"):
        stream = torch.cuda.Stream() if library == "torch" else cupy.cuda.Stream()
        consumer, graph = interop.Stream(), torch.cuda.CUDAGraph()
        buffer, other = interop.empty(SIZE, "uint8", stream=stream), interop.empty(SIZE, "uint8")
        buffer.fill(0), cuda.sync()
        Latch(stream, patience=0.3)
        cuda.write(stream, buffer.handle, 7)
        with torch.cuda.stream(stream) if library == "torch" else stream:
            if library == "torch":
                graph.capture_begin(capture_error_mode=cuda.capture_mode())
            else:
                stream.begin_capture()
            cuda.write(stream, other.handle, 1)
            array = buffer.to_cupy(stream=consumer)
            seen = cuda.read(consumer, array.data.ptr)
            graph.capture_end() if library == "torch" else stream.end_capture()
        cuda.sync()
        assert (seen == 7).all()


@pytest.mark.children
def test_the_report_counts_an_installed_array_once():
    process.run("""
        import cupy, interop
        interop.install()
        array = cupy.empty(1 << 20, "uint8")
        kept = interop.wrap(array), interop.wrap(interop.wrap(array[8:]).to_cupy())
        assert [(s.library, s.live) for s in interop.report().shares] == [("cupy", 1 << 20)]
    """)


@pytest.mark.children
@pytest.mark.parametrize("mode", ["interop", pytest.param("plain", marks=pytest.mark.control)])
def test_a_soak_of_four_libraries_under_a_memory_cap(mode):
    result = process.python("-m", "support.soak", mode, 12, CUDA_DEVICE_MAX_CONNECTIONS="16")
    assert result.returncode == 0, result.stderr[-3000:]
    print(result.stdout)
    wrong, checked = map(int, result.stdout.split())
    assert checked == 2000 and (wrong == 0 if mode == "interop" else wrong > 0)
