"""What each library takes and gives: dtypes, layouts, kinds of memory and streams."""

import numpy as np
import pytest
from support import cuda, process
from support.layouts import LAYOUTS, base
from support.libraries import cupy, jax, numba, numba_copy, torch

import interop

TO_HOST = {
    "cupy": lambda array: array.get(),
    "torch": lambda tensor: tensor.cpu().numpy(),
    "numba": lambda array: np.array(interop.wrap(array)),
    "jax": jax.device_get,
}
LACKS = {
    "cupy": {"float8_e4m3fn", "float8_e5m2", "int4", "S2"},
    "torch": {"int4", "S2"},
    "numba": {"float8_e4m3fn", "float8_e5m2", "int4"},
    "jax": {"int64", "float64", "complex128", "int4", "S2"},
}
DTYPES = "bool uint8 int16 int64 float16 bfloat16 float32 float64 complex64 complex128 "
DTYPES += "float8_e4m3fn float8_e5m2 int4 S2"


def export(buffer, library):
    return getattr(buffer, f"to_{library}")()


@pytest.mark.parametrize("library", TO_HOST)
@pytest.mark.parametrize("dtype", DTYPES.split())
def test_a_dtype_is_kept_or_refused(library, dtype):
    buffer = interop.empty(16, dtype)
    buffer.fill(1)
    if dtype in LACKS[library]:
        with pytest.raises(BufferError, match="dtype|x64|int4"):
            export(buffer, library)
        return
    back = interop.wrap(export(buffer, library))
    assert (back.dtype, back.handle) == (buffer.dtype, buffer.handle)
    assert np.array(back).tobytes() == np.ones(16, buffer.dtype).tobytes()


def test_jax_takes_64_bits_when_they_are_enabled():
    buffer = interop.empty(4, "float64")
    with jax.enable_x64():
        array = buffer.to_jax()
    assert (array.dtype, array.unsafe_buffer_pointer()) == (np.float64, buffer.handle)


@pytest.mark.parametrize("library", TO_HOST)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_is_kept_or_refused(library, layout):
    source, expected = LAYOUTS[layout](cupy.asarray(base())), LAYOUTS[layout](base())
    buffer = interop.wrap(source)
    refused = {
        "torch": {"reversed", "partly reversed"},
        "jax": set(LAYOUTS) - {"contiguous", "transposed", "offset", "empty", "reversed length 1"},
    }
    if layout in refused.get(library, ()):
        with pytest.raises(BufferError, match="negative strides|compact|aligned"):
            export(buffer, library)
        return
    array = export(buffer, library)
    np.testing.assert_array_equal(TO_HOST[library](array), expected, strict=True)
    back = interop.wrap(array)
    np.testing.assert_array_equal(np.array(back), expected, strict=True)
    assert not expected.size or back.handle == source.data.ptr


class Forwarder:
    def __init__(self, buffer):
        self.buffer = buffer

    def __dlpack__(self, **options):
        return self.buffer.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.buffer.__dlpack_device__()

    @property
    def __cuda_array_interface__(self):
        return self.buffer.__cuda_array_interface__


@pytest.mark.parametrize("forwarders", range(3))
@pytest.mark.parametrize("route", [torch.from_dlpack, torch.as_tensor, torch.asarray, torch.tensor])
def test_negative_strides_do_not_abort_torch(route, forwarders):
    array = interop.wrap(cupy.arange(4)[::-1])
    for _ in range(forwarders):
        array = Forwarder(array)
    with pytest.raises((BufferError, RuntimeError, TypeError)):
        route(array)
    assert cupy.asarray(array).tolist() == [3, 2, 1, 0]


@pytest.mark.parametrize("resource", [interop.ManagedMemoryResource, interop.PinnedMemoryResource])
def test_a_forwarder_is_offered_what_its_consumer_takes(resource):
    array = Forwarder(interop.zeros(64, "float32", mr=resource()))
    for take in (torch.from_dlpack, jax.dlpack.from_dlpack, np.from_dlpack):
        assert take(array).tolist() == [0] * 64


def test_negative_strides_reach_cupy_while_torch_is_loaded():
    buffer = interop.wrap(cupy.arange(4)[::-1])
    assert cupy.asarray(buffer).tolist() == cupy.from_dlpack(buffer).tolist() == [3, 2, 1, 0]


@pytest.mark.parametrize("layout", ["contiguous", "transposed", "stepped", "reversed", "broadcast"])
def test_layouts_as_kernel_arguments(layout):
    @numba.jit
    def total(array, out):
        for position, index in enumerate(np.ndindex(array.shape)):
            out[0] += position * array[index]

    expected, out = LAYOUTS[layout](base()), cupy.zeros(1)
    total[1, 1](interop.wrap(LAYOUTS[layout](cupy.asarray(base()))), interop.wrap(out))
    assert out.item() == expected.ravel() @ np.arange(expected.size)


@pytest.mark.parametrize("library", TO_HOST)
@pytest.mark.parametrize("resource", [interop.PinnedMemoryResource, interop.ManagedMemoryResource])
def test_pinned_and_managed_memory(library, resource):
    buffer = interop.empty(64, "float32", mr=resource())
    buffer.fill(3)
    array = export(buffer, library)
    assert (TO_HOST[library](array) == 3).all()
    back = interop.wrap(array)
    assert (back.handle, back.is_host_accessible, back.device_id) == (buffer.handle, True, 0)
    if library == "torch":
        assert array.is_cuda == (resource is interop.ManagedMemoryResource) != array.is_pinned()


@pytest.mark.parametrize("library", ["cupy", "numba"])
def test_host_memory_is_refused_by_gpu_libraries(library):
    with pytest.raises(BufferError, match="cannot use host memory"):
        export(interop.wrap(base()), library)


def test_host_memory_reaches_jax_if_aligned():
    buffer = interop.empty(64, "float32", mr=interop.HostMemoryResource())
    assert buffer.to_jax().unsafe_buffer_pointer() == buffer.handle
    with pytest.raises(BufferError, match="aligned to 64"):
        buffer.view(offset=4).to_jax()


def test_a_jax_array_is_read_only():
    buffer = interop.wrap(jax.numpy.arange(4) * 2)
    assert buffer.readonly and buffer.to_torch().tolist() == [0, 2, 4, 6]
    assert jax.numpy.from_dlpack(buffer).tolist() == [0, 2, 4, 6]


@pytest.mark.parametrize("library", TO_HOST)
def test_to_like(library):
    like, buffer = export(interop.empty(4, "float32"), library), interop.empty(8, "int32")
    array = buffer.to_like(like)
    assert type(array) is type(like) and interop.wrap(array).handle == buffer.handle


def test_a_stream_in_each_library_outlives_close():
    stream = interop.Stream()
    handle, converted = stream.handle, [stream.to_cupy(), stream.to_torch(), stream.to_numba()]
    stream.close()
    for foreign in converted:
        assert interop.empty(1, "uint8", stream=foreign).deallocation_stream.handle == handle
        foreign.synchronize()


@pytest.mark.parametrize("make", [cupy.cuda.Stream, torch.cuda.Stream, numba.stream])
def test_an_owning_stream_is_tied_down(make):
    stream = make()
    handle, buffer = cuda.handle_of(stream), interop.empty(8, "uint8", stream=stream)
    del stream
    numba.current_context().deallocations.clear()
    assert buffer.deallocation_stream.handle == handle
    buffer.fill(1)
    assert np.array(buffer).all()


def test_the_legacy_stream_in_each_library():
    legacy = interop.empty(1, "uint8").deallocation_stream
    assert legacy.to_cupy() == cupy.cuda.Stream.null
    assert legacy.to_torch() == torch.cuda.default_stream()
    assert cuda.handle_of(legacy.to_numba()) == 1


def test_to_numba_binds_the_array_to_the_stream():
    stream, source, target = interop.Stream(), interop.empty(256, "uint8"), cupy.zeros(256, "uint8")
    source.fill(9)
    array = source.to_numba(stream=stream)
    assert cuda.handle_of(array.stream) == stream.handle
    numba_copy[1, 256, array.stream](interop.wrap(target), array)
    stream.sync()
    assert (target == 9).all() and (array[4:8].copy_to_host() == 9).all()


@pytest.mark.children
def test_demo():
    result = process.python("-m", "interop", "demo", CUDA_DEVICE_MAX_CONNECTIONS="8")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "left out" not in result.stdout and result.stdout.count("  ok ") == 10


def test_a_refused_conjugate_is_left_untouched():
    """torch's record_stream() would copy it, and then read past the end of its own arguments."""
    lazy = torch.ones(4, dtype=torch.complex64, device="cuda").conj()
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    with pytest.raises(BufferError, match="resolve_conj"):
        interop.wrap(lazy)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
