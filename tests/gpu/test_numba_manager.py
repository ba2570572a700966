"""Numba's external memory manager. Each test needs a process in which Numba has not started."""

import pytest
from support import process

pytest.importorskip("numba_cuda")

LATE_READER = """
    import interop
    from numba import cuda as numba
    from support import cuda
    cuda.prepare()
    {install}
    consumer, producer = cuda.RawStream(), cuda.RawStream()
    [numba.device_array(cuda.SIZE, "uint8") for _ in range(2)]
    interop.drain()
    array = numba.device_array(cuda.SIZE, "uint8")
    assert interop._native.allocation_count() == 1
    cuda.write(producer, array.device_ctypes_pointer.value, 1)
    cuda.sync()
    with cuda.Latch(consumer):
        part = array[1:]
        seen = cuda.read(consumer, array.device_ctypes_pointer.value)
        del array, part
        again = numba.device_array(cuda.SIZE, "uint8")
        cuda.write(producer, again.device_ctypes_pointer.value, 2)
        cuda.sync(producer)
    del again
    interop.drain()
    cuda.sync()
    print(set(seen.tolist()), interop._native.allocation_count())
"""


def test_late_reader_when_installed():
    install = "interop.install(interop.DeviceMemoryResource(), libraries=['numba'])"
    assert process.run(LATE_READER.format(install=install)) == "{1} 0\n"


def test_late_reader_when_chosen_by_the_environment():
    program = LATE_READER.format(install="")
    assert process.run(program, NUMBA_CUDA_MEMORY_MANAGER="interop.adapters.numba") == "{1} 0\n"


@pytest.mark.control
def test_control_the_manager_without_its_fence():
    install = "interop.install(libraries=['numba']); interop.configure(ordering='declared')"
    assert process.run(LATE_READER.format(install=install)) == "{2} 0\n"


def test_installing_too_late_is_an_error():
    process.run("""
        import interop, pytest
        from numba import cuda
        cuda.device_array(1)
        mr = interop.TrackingResource(interop.DeviceMemoryResource())
        with pytest.raises(RuntimeError, match="too late.*NUMBA_CUDA_MEMORY_MANAGER"):
            interop.install(mr, libraries=["numba"])
        assert interop.default_resource() is not mr
    """)
