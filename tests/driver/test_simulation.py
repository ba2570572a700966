"""The simulated driver objects to what it says it does, and finds nothing leaked."""

import pytest
from cuda.bindings import driver
from support import cuda, process, sim
from support.cuda import Graph, RawBlock, RawStream
from support.threads import on_new_thread

pytestmark = pytest.mark.sim


def test_a_race_that_timing_hid():
    first, second = RawStream(), RawStream()
    block = RawBlock(first)
    cuda.sync()
    cuda.read(second, block.handle)
    with sim.expecting("free on stream"):
        block.close()


def test_a_use_after_the_free():
    block = RawBlock(1)
    block.close()
    with sim.expecting("after its free"):
        cuda.write(1, block.handle, 0)


def test_dead_handles():
    handle, event = RawStream().handle, cuda.call("cuEventCreate", 0)
    cuda.call("cuEventDestroy", event)
    with sim.expecting("dead stream"):
        driver.cuStreamGetId(handle)
    with sim.expecting("dead event"):
        driver.cuEventQuery(event)


def test_a_missing_or_wrong_context():
    with sim.expecting("no context"):
        on_new_thread(driver.cuStreamQuery, 1)
    event = cuda.call("cuEventCreate", 0)
    with sim.expecting("another context"), cuda.inside(cuda.primary(1)):
        driver.cuEventRecord(event, 1)
    cuda.call("cuEventDestroy", event)


def test_an_unsafe_call_during_a_capture():
    stream, other = RawStream(), RawStream()
    with sim.expecting("invalidated"), pytest.raises(AssertionError), Graph(stream):
        driver.cuStreamQuery(other.handle)


@pytest.mark.children
def test_only_spare_events_outlast_a_program():
    program = """
        import interop
        from support import sim
        sim.load()
        resources = [interop.DeviceMemoryResource(), interop.PinnedMemoryResource(),
                     interop.ManagedMemoryResource()]
        for mr in resources * 50:
            buffer = mr.allocate(100, stream=interop.Stream())
            buffer.fill(1, stream=interop.Stream())
            buffer.__cuda_array_interface__, buffer.__cuda_array_interface__
        del buffer
        interop.drain()
        for mr in resources:
            mr.trim()
        print(sim.count("blocks"), sim.count("streams"), sim.count("events") < 8)
    """
    # The one stream is the context's own, for allocations that must be ready at once.
    assert process.run(program) == "0 1 True\n"
