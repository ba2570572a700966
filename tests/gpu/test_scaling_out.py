"""Growth, sharing and Dask with the array libraries."""

import pytest
from support import process
from support.libraries import cupy, torch
from support.remote import Remote
from support.threads import eventually

import interop


def test_arrays_outlive_growth():
    mr = interop.VirtualMemoryResource(reserve="2MiB")
    tensor = (small := interop.empty(4, "float32", mr=mr)).to_torch().fill_(3)
    array = mr.grow(small, 64 << 20).view("float32").to_cupy()
    del small
    array[2:] = 5
    assert array[:4].tolist() == tensor.tolist() == [3, 3, 5, 5] and array[-1] == 5


@pytest.mark.children
def test_a_cupy_array_becomes_a_tensor_in_another_process():
    mr = interop.TrackingResource(interop.DeviceMemoryResource(ipc_enabled=True))
    interop.install(mr, libraries=["cupy"])
    try:
        array = cupy.arange(12.0).reshape(3, 4)
    finally:
        interop.uninstall()
    with Remote() as child, interop.wrap(array[1:].T).share() as handle:
        code = "b = handle.open(); result = b.to_torch().neg_().tolist(); b.sync()"
        assert child(code, handle=handle) == [[-4, -8], [-5, -9], [-6, -10], [-7, -11]]
    assert torch.from_dlpack(array)[:, 1].tolist() == [1, -5, -9]
    del array
    assert eventually(lambda: mr.live_bytes == 0, interop.drain)


@pytest.mark.children
def test_cupy_torch_and_numba_on_two_dask_workers_one_of_which_restarts():
    pytest.importorskip("distributed")
    result = process.python("-m", "support.dask_job", "libraries", "plugin")
    assert (result.returncode, result.stdout) == (0, "equal, 0 bytes live\n"), result.stderr
