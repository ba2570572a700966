"""The parts of Numba's memory manager that need no kernel."""

import pytest
from support import process

pytestmark = pytest.mark.children

pytest.importorskip("numba_cuda")

SETUP = """
import interop, pytest
from numba import cuda
mr = interop.LimitResource(interop.DeviceMemoryResource(), "1MiB")
interop.install(mr, libraries=["numba"])
context = cuda.current_context()

def live():
    interop.drain()
    return {(s.place, s.library): s.live for s in interop.report().shares}
"""


def test_every_kind_of_memory_is_ours():
    program = """
arrays = [cuda.device_array(8, "u1"), cuda.pinned_array(16, "u1"), cuda.mapped_array(32, "u1"),
          cuda.managed_array(64, "u1"), cuda.device_array(0)]
arrays[2][:] = arrays[3][:32] = 7
arrays = [array[1:] for array in arrays[:4]]
assert live() == {("GPU 0", "numba"): 8, ("pinned", "numba"): 48, ("managed", "numba"): 64}
with pytest.raises(BufferError, match="IPC shares only"):
    arrays[0].get_ipc_handle()
arrays.clear()
assert not live()
context.memhostalloc(8, wc=True), context.memallocmanaged(8, attach_global=False)
"""
    process.run(SETUP + program)


def test_memory_info_deferral_and_exhaustion():
    program = """
with cuda.defer_cleanup():
    with cuda.defer_cleanup():
        cuda.device_array(1024, "u1")
    assert live() and context.get_memory_info() == (1023 << 10, 1 << 20)
assert not live()
with pytest.raises(cuda.cudadrv.driver.CudaAPIError, match="limit of 1.0 MiB") as caught:
    cuda.device_array(2 << 20, "u1")
assert caught.value.code == 2
for _ in range(4):
    cuda.device_array(1 << 20, "u1")
"""
    process.run(SETUP + program)


def test_reset_frees_only_numbas_blocks():
    program = """
ours, theirs = interop.empty(8, "u1"), cuda.device_array(16, "u1")
context.reset()
assert live() == {("GPU 0", "interop"): 8}
del theirs
ours.fill(1)
assert mr.live_bytes == 8
"""
    process.run(SETUP + program)


@pytest.mark.sim
def test_we_go_on_after_numba_resets_the_context():
    program = """
before = cuda.device_array(16, "u1"), cuda.pinned_array(16)
cuda.close()
del before
assert mr.live_bytes == 0
for resource in (mr, interop.PinnedMemoryResource()):
    resource.allocate(16).fill(1)
    resource.trim()
"""
    process.run(SETUP + program)


def test_large_blocks_go_straight_back_to_another_librarys_pool():
    program = """
from interop.resources.foreign import ForeignResource
from support import cuda as raw

class Theirs(ForeignResource):
    def _take(self, size, stream):
        block = interop.empty(size, "u1", stream=stream, mr=interop.DeviceMemoryResource())
        return block.handle, block

raw.prepare()
interop.install(interop.TrackingResource(theirs := Theirs(0)), libraries=["numba"])
array, reader = cuda.device_array(300 << 20, "u1"), raw.RawStream()
raw.write(reader, array.device_ctypes_pointer.value, 1)
with raw.Latch(reader):
    seen = raw.read(reader, array.device_ctypes_pointer.value)
    del array
    assert not theirs._blocks
raw.sync()
assert seen.all()
"""
    process.run(SETUP + program)


def test_arrays_and_streams_both_ways_and_under_protect():
    """.ci/versions runs this on Colab's older numba-cuda too."""
    process.run("""
        import warnings, numpy, interop
        warnings.simplefilter("error", RuntimeWarning)
        interop.protect()
        from numba import cuda
        stream = cuda.stream()
        array = cuda.device_array(6, "f4", stream=stream)
        interop.wrap(array).copy_from(numpy.arange(6, dtype="f4"))
        buffer = interop.wrap(array[2:])
        assert buffer.deallocation_stream.handle == int(stream.__cuda_stream__()[1])
        for back in (buffer.to_numba(), buffer.to_numba(stream=interop.Stream()),
                     cuda.as_cuda_array(buffer), cuda.as_cuda_array(array)[2:]):
            assert numpy.array(interop.wrap(back)).tolist() == [2, 3, 4, 5]
        assert array.__cuda_array_interface__["data"][0] == buffer.handle - 8
        assert type(interop.empty_like(array)) is type(array)
        assert buffer._numba_type_ == array._numba_type_
        assert any("Numba" in pool.name for pool in interop.report().other_pools)
    """)
