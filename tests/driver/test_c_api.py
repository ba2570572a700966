"""interop.h, through a real extension."""

import shutil
import subprocess
import weakref
from pathlib import Path

import numpy
import pytest
from support import cuda, extension, sim
from support.cuda import SIZE, Latch, independent_streams
from support.extension import CONTIGUOUS, HOST, OWN_STREAM, WRITE

import interop

pytestmark = pytest.mark.children


@pytest.fixture(scope="module")
def api():
    return extension.build()


@pytest.mark.parametrize("with_dlpack", [False, True])
def test_the_header_is_c_and_agrees_with_dlpack(with_dlpack):
    source = (
        """
        #include <interop.h>
        #include <stddef.h>
        char sizes[sizeof(DLTensor) == 48 && offsetof(DLTensor, dtype) == 20 ? 1 : -1];
        char fields[offsetof(DLTensor, strides) == 32 &&
                    offsetof(InteropTensor, stream) == 48 ? 1 : -1];
        char codes[kDLCUDAManaged == 13 && kDLBfloat == 4 && kDLBool == 6 ? 1 : -1];
        /* Version 1.0, whose places never change. */
        char table[offsetof(InteropAPI, acquire) == 8 && offsetof(InteropAPI, release) == 16 &&
                   offsetof(InteropAPI, allocate) == 24 && offsetof(InteropAPI, to_buffer) == 32 &&
                   offsetof(InteropAPI, empty_like) == 40 ? 1 : -1];
    """
        + "DLManagedTensor theirs;" * with_dlpack
    )
    more = ["-isystem", sim.include_path("tvm_ffi/include", "dlpack/dlpack.h")] * with_dlpack
    command = ["cc", "-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-fsyntax-only"]
    subprocess.run(
        [*command, *extension.INCLUDES, *more, "-xc", "-"], input=source, text=True, check=True
    )


@pytest.mark.parametrize(("name", "wanted"), [("MAJOR 1", "2.0"), ("MINOR 0", "1.1")])
def test_an_extension_for_a_newer_table_is_refused(tmp_path, name, wanted):
    header = Path(shutil.copy(Path(interop.get_include(), "interop.h"), tmp_path))
    header.write_text(header.read_text().replace(name, f"{name[:-1]}{int(name[-1]) + 1}"))
    command = [*extension.CXX, "-I", tmp_path, sim.ROOT / "tests/extension/extension.cpp"]
    with pytest.raises(ImportError, match=f"needs version {wanted} .* has 1.0"):
        extension.load("extension", command)


def test_host_arrays(api):
    array = numpy.arange(24, dtype="float32").reshape(4, 6)[::-1, ::2]
    assert api.describe(api.acquire(array, OWN_STREAM)) == {
        "data": array.ctypes.data,
        "stream": HOST,
        "axes": [(4, -6), (3, 2)],
        "dtype": (2, 32),
        "device": (1, 0),
    }
    assert api.twice(array).tolist() == (2 * array).tolist()
    assert api.to_buffer(api.allocate(5, HOST)).device_id is None


def test_a_tensor_gets_a_tensor_and_autograd_hears_of_a_write(api):
    torch = pytest.importorskip("torch")
    x = torch.ones(3)
    assert api.twice(x).tolist() == [2] * 3 and x._version == 0
    api.acquire(x, HOST, WRITE)
    assert x._version == 1


def test_errors(api):
    device, host = interop.empty((2, 2), "uint8"), numpy.zeros(3)
    for arguments, kind, message in (
        ((object(), HOST), TypeError, "object"),
        ((device, HOST), BufferError, "in device memory"),
        ((host, 0), BufferError, "in host memory"),
        ((device, 12345), ValueError, "not a CUDA stream"),
        ((device, 0, 8), ValueError, "no flags 8"),
        ((device.view(readonly=True), 0, WRITE), ValueError, "read-only"),
        ((device.T, 0, WRITE | CONTIGUOUS), BufferError, "must be C-contiguous"),
        ((numpy.zeros(3, "S2"), HOST), BufferError, "DLPack cannot express"),
    ):
        with pytest.raises(kind, match=message):
            api.acquire(*arguments)
    with pytest.raises(ValueError, match="negative"):
        api.allocate(-1, 0)
    with pytest.raises(ValueError, match="no stream of its own"):
        api.allocate(1, OWN_STREAM)
    with pytest.raises(interop.OutOfMemoryError):
        api.allocate(1 << 50, 0)


def test_it_allocates_from_the_installed_resource(api):
    mr, stream = interop.TrackingResource(interop.DeviceMemoryResource()), interop.Stream()
    interop.install(mr, libraries=[])
    try:
        tensor = api.allocate(SIZE, stream.handle)
    finally:
        interop.uninstall()
    cuda.write(stream, api.describe(tensor)["data"], 3)
    buffer = api.to_buffer(tensor)
    del tensor
    assert mr.live_bytes == SIZE and (numpy.array(buffer) == 3).all()


@pytest.mark.parametrize("flags", [0, CONTIGUOUS])
def test_it_is_ready_on_the_stream(api, flags):
    theirs, ours = independent_streams()
    buffer = interop.zeros(SIZE, "uint8", stream=theirs)
    given = buffer[::-1] if flags else buffer
    api.acquire(given, ours.handle, flags)
    cuda.sync()
    with Latch(theirs):
        buffer.fill(1)
        tensor = api.acquire(given, ours.handle, flags)
        seen = cuda.read(ours, api.describe(tensor)["data"])
        assert not cuda.becomes_idle(ours, 0.02)
    cuda.sync()
    assert (seen == 1).all() and api.describe(tensor)["axes"] == [(SIZE, 1)]


@pytest.mark.parametrize("kind", [interop.Stream, cuda.RawStream])
@pytest.mark.parametrize("protected", [True, pytest.param(False, marks=pytest.mark.control)])
def test_a_release_without_the_gil_follows_the_reader(api, kind, protected):
    theirs = interop.Stream()
    ours = cuda.independent(kind, theirs)
    buffer = interop.empty(SIZE, "uint8", stream=theirs)
    buffer.fill(1)
    cuda.sync()
    with Latch(ours):
        tensor = protected and api.acquire(buffer, ours.handle)
        seen = cuda.read(ours, buffer.handle)
        del buffer
        if protected:
            api.release_on_thread(tensor)
        again = interop.empty(SIZE, "uint8", stream=theirs)
        again.fill(9)
        cuda.sync(theirs)
    cuda.sync()
    assert (seen == (1 if protected else 9)).all()
    assert protected or not sim.library or "race" in sim.take_violations()


def test_a_release_without_the_gil_lets_go_of_a_python_owner(api):
    array = numpy.zeros(3)
    tensor, alive = api.acquire(array, HOST), weakref.ref(array)
    del array
    api.release_on_thread(tensor)
    interop.drain()
    assert alive() is None


@pytest.mark.parametrize("per_thread", [False, True])
def test_the_arrays_own_stream_waits_for_a_write(api, per_thread):
    ours, theirs = independent_streams()
    handle = 2 if per_thread else ours.handle
    buffer = interop.zeros(SIZE, "uint8", stream=theirs)
    cuda.sync()
    with Latch(handle):
        tensor = api.acquire(buffer, handle, WRITE)
        cuda.write(handle, buffer.handle, 5)
        api.release_on_thread(tensor)
        seen = cuda.read(theirs, buffer.handle)
        cuda.becomes_idle(theirs, 0.02)
    cuda.sync()
    assert (seen == 5).all()
