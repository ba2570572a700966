"""Pickles and copies of every kind of memory."""

import copy
import pickle

import numpy as np
import pytest
from support import cuda, process, sim
from support.cuda import SIZE, Latch
from support.layouts import LAYOUTS, base, on_gpu

import interop

KINDS = [
    interop.DeviceMemoryResource,
    interop.PinnedMemoryResource,
    interop.ManagedMemoryResource,
    interop.VirtualMemoryResource,
]
COPIES = {"pickle": lambda buffer: pickle.loads(pickle.dumps(buffer, 5)), "deepcopy": copy.deepcopy}


@pytest.mark.parametrize("route", COPIES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", KINDS)
def test_value_layout_and_kind_of_memory(kind, layout, route):
    whole, original = on_gpu(base(), LAYOUTS[layout], kind())
    cut = LAYOUTS[layout](base())
    loaded = COPIES[route](original)
    whole.fill(-1)
    assert (loaded.shape, loaded.strides, loaded.dtype) == (cut.shape, cut.strides, cut.dtype)
    assert loaded.__dlpack_device__() == original.__dlpack_device__()
    assert np.array_equal(np.array(loaded), cut)


@pytest.mark.parametrize("route", COPIES)
def test_a_pending_write_is_in_the_copy(route):
    writer, buffer = interop.Stream(), interop.empty(SIZE, "uint8", stream=interop.Stream())
    buffer.fill(0), cuda.sync()
    Latch(writer, patience=0.05)
    buffer.record_stream(writer)
    cuda.write(writer, buffer.handle, 1)
    assert (np.array(COPIES[route](buffer)) == 1).all()


def test_deepcopy_stays_on_the_gpu_and_does_not_block():
    mr, stream = interop.TrackingResource(interop.DeviceMemoryResource()), interop.Stream()
    buffer = mr.allocate(SIZE, stream=stream)
    mr.allocate(SIZE, stream=stream).close()
    with Latch(stream):
        buffer.fill(1)
        twin = copy.deepcopy(buffer)
    assert (twin.memory_resource, twin.deallocation_stream) == (mr, stream)
    assert (np.array(twin) == 1).all()


def test_the_stored_samples_open():
    samples = pickle.loads((sim.ROOT / "tests/data/gpu-buffers-v1.pickle").read_bytes())
    assert [sample.__dlpack_device__()[0] for sample in samples] == [2, 3, 13]
    assert all(np.array(sample).tolist() == [[0, 2, 4], [1, 3, 5]] for sample in samples)


@pytest.mark.children
def test_loading_without_a_gpu():
    stored = [pickle.dumps(kind().allocate(4)) for kind in KINDS[:3]]
    program = f"""
        import pickle, pytest
        device, pinned, managed = {stored}
        assert not pickle.loads(pinned).is_device_accessible
        for data in (device, managed):
            with pytest.raises(RuntimeError, match="stored from .* no usable GPU.* numpy.array"):
                pickle.loads(data)
    """
    process.run(program, gpu=False)
