"""Numba's external memory manager. Each test needs a process in which Numba has not started."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import numba_suite, process

pytestmark = pytest.mark.children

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
    assert interop._native.unreturned() == cuda.SIZE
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
    print(set(seen.tolist()), interop._native.unreturned())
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


# A group whose tests were skipped, or not found, would compare equal.
PASSES_EXCEED = {
    "driver": 12,
    "memory": 33,
    "device arrays": 105,
    "arrays in kernels": 32,
    "interfaces": 23,
}


@pytest.mark.timeout(600)
@pytest.mark.parametrize("group", numba_suite.GROUPS)
def test_numbas_own_tests_pass_as_they_do_without_us(group, tmp_path):
    pytest.importorskip("filecheck")

    def outcomes(manager):
        path = tmp_path / manager
        options = {"NUMBA_CUDA_MEMORY_MANAGER": manager, "timeout": 500}
        result = process.python("-m", "support.numba_suite", path, group, **options)
        assert result.returncode == 0, result.stderr
        return json.loads(path.read_text())

    with ThreadPoolExecutor() as pool:
        theirs, ours = pool.map(outcomes, ["default", "interop.adapters.numba"])
    for name, run in (("Numba's", theirs), ("ours", ours)):
        print(name, Counter(outcome.partition(":")[0] for outcome in run.values()))
    assert Counter(ours.values())["passed"] > PASSES_EXCEED[group]
    unexplained = {}
    for test, outcome in ours.items():
        if outcome[:6] != theirs[test][:6]:
            print(test, outcome.splitlines()[-1])
            skipped_by_numba = outcome.startswith("skipped")
            refused_ipc = ".test_ipc." in test and "IPC shares only" in outcome
            if not (skipped_by_numba or refused_ipc):
                unexplained[test] = outcome
    assert not unexplained, "\n".join(unexplained.values())


IPC = """
import multiprocessing, numpy, cupy, interop
from numba import cuda

def read(handle):
    with handle as array:
        return array.copy_to_host().tolist()

if __name__ == "__main__":
    interop.install(cupy.cuda.MemoryPool(), libraries=["numba"])
    cuda.device_array(1 << 16)  # so that the next two are parts of one block
    interop.drain()
    first, second = cuda.to_device(numpy.zeros(8)), cuda.to_device(numpy.arange(8))
    handle = second[2:].get_ipc_handle()
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(handle._ipc_handle.offset, pool.apply(read, [handle]))
"""


def test_ipc_with_an_offset(tmp_path):
    (tmp_path / "share.py").write_text(IPC)
    result = process.python(tmp_path / "share.py")
    assert result.stdout == "528 [2, 3, 4, 5, 6, 7]\n", result.stderr
