"""Device Buffers in Dask's messages."""

import numpy as np
import pytest
from support import cuda, process
from support.cuda import SIZE, Latch
from support.layouts import LAYOUTS, base, on_gpu
from support.resources import Cai

import interop

protocol = pytest.importorskip("distributed.protocol")
pytest.importorskip("interop.adapters.dask")


def received(frame):
    """What a CUDA transport delivers: the bytes in an array of its own."""
    if not hasattr(frame, "__cuda_array_interface__"):
        return bytes(frame)
    target = interop.empty(frame.nbytes, "uint8")
    target.copy_from(frame)
    return Cai(target)


@pytest.mark.parametrize("family", ["dask", "cuda"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_serializers(family, layout):
    whole, original = on_gpu(base(), LAYOUTS[layout])
    cut = LAYOUTS[layout](base())
    header, (frame,) = protocol.serialize(original, serializers=[family])
    in_place = family == "cuda" and layout not in ("pitched", "stepped", "length 1", "empty")
    assert hasattr(frame, "__cuda_array_interface__") == in_place
    assert not in_place or 0 <= frame.handle - whole.handle < whole.nbytes
    loaded = protocol.deserialize(header, [received(frame)])
    assert loaded.strides == cut.strides and not loaded.is_host_accessible
    assert np.array_equal(np.array(loaded), cut)


def test_a_cuda_frame_is_ready_on_any_stream():
    writer, reader = interop.Stream(), interop.Stream()
    buffer = interop.empty(SIZE, "uint8", stream=writer)
    Latch(writer, patience=0.05)
    buffer.fill(1)
    _, (frame,) = protocol.serialize(buffer, serializers=["cuda"])
    seen = cuda.read(reader, frame.handle)
    reader.sync()
    assert (seen == 1).all()


@pytest.mark.children
def test_a_job_on_two_workers_one_of_which_restarts():
    result = process.python("-m", "support.dask_job", "device", "plugin")
    assert (result.returncode, result.stdout) == (0, "equal, 0 bytes live\n"), result.stderr
