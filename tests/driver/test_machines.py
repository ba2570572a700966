"""Old drivers, GPUs with no pools, several GPUs, green contexts, and GPUs that cannot be used."""

import pytest
from support import process, sim

START = """
import numpy, pytest, interop
from support import cuda
from support.cuda import SIZE, Latch
cuda.prepare()
"""
LATE_READER = """
own, mr = interop.Stream(), interop.TrackingResource(interop.default_resource())
buffer = interop.empty(SIZE, "uint8", stream=own, mr=mr)
buffer.fill(1)
capsule = buffer.__dlpack__(stream=-1)
own.sync()
with cuda.inside(cuda.primary()):
    reader = cuda.RawStream()
    Latch(reader, patience=0.3)
    seen = cuda.read(reader, buffer.handle)
del buffer, capsule
interop.drain()
assert not mr.live_bytes
interop.empty(SIZE, "uint8", stream=own, mr=mr).fill(9)
own.sync()
with cuda.inside(cuda.primary()):
    cuda.sync()
assert (seen == 1).all()
"""


@pytest.mark.children
@pytest.mark.sim
def test_driver_535():
    program = """
with cuda.Graph(own) as graph:
    kept = interop.zeros(SIZE, "uint8", stream=own, mr=mr)
assert kept.device_id == 0
del kept
interop.drain()
assert mr.live_bytes == SIZE
graph.replay(), graph.destroy()
"""
    process.run(START + LATE_READER + program, sim_flags=("-DSIM_CUDA_12_2",))


@pytest.mark.children
@pytest.mark.sim
def test_on_driver_535_an_export_waits_for_an_unknown_writer():
    program = """
writer, buffer = cuda.RawStream(), interop.zeros(SIZE, "uint8")
buffer.sync()
buffer.record_stream(writer)
Latch(writer, patience=0.1)
cuda.write(writer, buffer.handle, 4)
assert (numpy.array(buffer) == 4).all()
"""
    process.run(START + program, sim_flags=("-DSIM_CUDA_12_2",))


@pytest.mark.children
@pytest.mark.sim
def test_a_gpu_with_no_pools():
    program = """
mr = interop.DeviceMemoryResource()
assert not mr.is_stream_ordered
first = interop.empty(SIZE, "uint8").handle
interop.drain()
assert interop.empty(SIZE, "uint8").handle == first and interop.report().cached["GPU 0"]
for size in (3 << 30, 2 << 30, 3 << 30):
    assert interop.empty(size, "uint8").device_id == 0
assert interop.zeros((4, 6), "f4", device_id=1).T.copy().device_id == 1
mr.trim()
assert "GPU 0" not in interop.report().cached
with pytest.raises(interop.CUDAError, match="GPU 0 has no memory pools"):
    interop.DeviceMemoryResource(ipc_enabled=True)
"""
    process.run(START + LATE_READER + program, SIM_CUDA_NO_POOLS="1")


@pytest.mark.children
@pytest.mark.sim
def test_a_kernel_reads_another_gpus_pool():
    program = """
for mr in (interop.DeviceMemoryResource(1), interop.DeviceMemoryResource(1, ipc_enabled=True)):
    far = interop.empty(SIZE, "uint8", mr=mr)
    far.fill(3), far.sync()
    assert (cuda.fetch(far.handle) == 3).all()
"""
    process.run(START + program)


@pytest.mark.sim
@pytest.mark.control
def test_control_a_pool_of_the_drivers_own_gives_no_access():
    from support import cuda

    block = cuda.RawBlock(1)
    with cuda.inside(cuda.primary(1)), pytest.raises(AssertionError, match="ILLEGAL_ADDRESS"):
        cuda.write(1, block.handle, 0)
    assert "not granted" in sim.take_violations()
    block.close()


@pytest.mark.children
@pytest.mark.sim
def test_copies_between_gpus_that_are_not_peers():
    program = """
base = numpy.arange(64 * 512, dtype="f4").reshape(64, 512)
streams = [None, interop.Stream(0), interop.Stream(1)]
for part in (numpy.s_[:], numpy.s_[:, :256], numpy.s_[::-1, ::3]):
    for stream in streams:
        near, far, twin = (interop.zeros(base.shape, "f4", device_id=gpu) for gpu in (0, 1, 1))
        near.copy_from(base, stream=stream)
        far[part].copy_from(near[part], stream=stream)
        twin[part].copy_from(far[part], stream=stream)
        back = numpy.zeros_like(base)
        twin[part].copy_to(back[part], stream=stream)
        assert (back[part] == base[part]).all()
        far.fill(2, stream=stream)
        assert (numpy.array(far) == 2).all()
"""
    process.run(START + program, SIM_CUDA_NO_PEERS="1")


@pytest.mark.children
@pytest.mark.parametrize("quirks", [{}, pytest.param({"SIM_CUDA_12": "1"}, marks=pytest.mark.sim)])
def test_memory_of_a_green_context_waits_for_a_reader_outside_it(quirks):
    program = """
cuda.call("cuCtxSetCurrent", cuda.green_context())
theirs = cuda.RawStream()
assert numpy.array(interop.zeros(4, "uint8", stream=theirs)).sum() == 0
"""
    process.run(START + program + LATE_READER, **quirks)


@pytest.mark.children
@pytest.mark.sim
def test_an_unusable_gpu_is_named():
    program = """
        import interop, pytest
        with pytest.warns(RuntimeWarning, match="host memory, because .*the driver reports"):
            assert interop.empty(4, "int8").device_id is None
    """
    process.run(program, SIM_CUDA_BROKEN="1")


@pytest.mark.children
@pytest.mark.parametrize("start", ["interop.Stream()", "cuda.prepare()"])
def test_so_is_a_fork(start):
    program = f"""
        import os, warnings, interop, pytest
        from support import cuda
        warnings.simplefilter("ignore", DeprecationWarning)
        {start}
        if not os.fork():
            with pytest.warns(RuntimeWarning, match="host memory, because .*'spawn'"):
                assert interop.empty(4, "int8").device_id is None
            os._exit(0)
        assert not os.wait()[1]
    """
    process.run(program)
