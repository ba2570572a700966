"""A failure at each driver call in turn."""

import gc
import warnings

import numpy as np
import pytest
from cuda.bindings import driver
from support import cuda, process, sim
from support.cuda import SIZE, Graph, RawStream
from support.resources import Cai, Recording

import interop
from interop import _native

pytestmark = [pytest.mark.sim, pytest.mark.leaks]


def use(buffer, stream):
    with buffer.use(stream, write=True):
        pass


def give_back(mr, stream):
    buffer = mr.allocate(SIZE)
    buffer.record_stream(stream)
    pointer, size, stream = buffer.release()
    while True:  # the block is the caller's, and must still be after a failure
        try:
            return mr.deallocate(pointer, size, stream=stream)
        except interop.CUDAError:
            pass


SCENARIOS = {
    "stream": lambda b, mr, s: interop.Stream().wait(s),
    "allocate": lambda b, mr, s: mr.allocate(33 << 20, stream=s).close(),
    "cached": lambda b, mr, s: (mr.allocate(SIZE, stream=s).close(), mr.trim()),
    "pinned": lambda b, mr, s: (
        (pinned := interop.PinnedMemoryResource()).allocate(SIZE, stream=s).to_numpy(),
        interop.drain(),
        pinned.trim(),
    ),
    "held": lambda b, mr, s: (use(mr.allocate(SIZE), s), interop.drain()),
    "release": lambda b, mr, s: give_back(mr, s),
    "dlpack": lambda b, mr, s: b.__dlpack__(stream=s.handle, copy=True),
    "cai": lambda b, mr, s: (use(b, s), b.__cuda_array_interface__),
    "wrap": lambda b, mr, s: interop.wrap(Cai(b, stream=1), stream=s).sync(),
    "capsule": lambda b, mr, s: interop.wrap(b.__dlpack__(), stream=s),
    "copy": lambda b, mr, s: b.copy_to(bytearray(SIZE), stream=s),
    "fill": lambda b, mr, s: b.fill(1, stream=s),
    "move": lambda b, mr, s: b.view().close(s),
}


def undo_failed_restores():
    """Nothing can put back a context or a capture mode if the driver refuses to."""
    cuda.call("cuThreadExchangeStreamCaptureMode", driver.CUstreamCaptureMode(0))


@pytest.mark.parametrize("kind", [interop.Stream, RawStream])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_state_stays_whole(scenario, kind):
    raised = 0
    for nth in range(1, 400):
        mr, stream = interop.TrackingResource(interop.DeviceMemoryResource()), kind()
        before = _native.unreturned()
        buffer = mr.allocate(SIZE, stream=interop.Stream())
        buffer.fill(1)
        with warnings.catch_warnings(record=True, action="always") as caught:
            with sim.failing("cu", nth) as struck:
                try:
                    SCENARIOS[scenario](buffer, mr, stream)
                except interop.CUDAError as error:
                    assert error.code == 999
                    raised += 1
            undo_failed_restores()
            assert (np.array(buffer) == 1).all()
            del buffer
            gc.collect(0)
            interop.drain()
        assert all(warning.category is interop.CleanupWarning for warning in caught)
        leaked = mr.live_bytes or _native.unreturned() - before
        # Only the free itself is never tried again.
        lost = any("could not be freed" in str(warning.message) for warning in caught)
        assert not leaked or (lost and struck[0].startswith(("cuMemFree", "cuThread"))), struck
        assert not sim.take_violations()
        mr.trim()
        if not struck:
            break
    assert raised and not struck and [str(warning.message) for warning in caught] == []


def test_cleanup_warns_and_never_frees_early():
    warned = 0
    for nth in range(1, 400):
        mr, reader = Recording(interop.DeviceMemoryResource()), interop.Stream()
        buffer = mr.allocate(SIZE)
        buffer.record_stream(reader)
        with warnings.catch_warnings(record=True, action="always") as caught:
            with cuda.Latch(reader), sim.failing("cu", nth) as struck:
                buffer.close()
                assert not mr.freed
            undo_failed_restores()
            interop.drain()
        assert len(mr.freed) == 1
        warned += bool(caught)
        if not struck:
            break
    assert warned and not struck


def test_a_second_failure_leaks_the_block():
    mr, reader = Recording(interop.DeviceMemoryResource()), interop.Stream()
    buffers = [mr.allocate(SIZE)]
    buffers[0].record_stream(reader)
    for step, message in ((buffers.clear, "tried again"), (interop.drain, "could not be freed")):
        with sim.failing("cuStreamQuery"), pytest.warns(interop.CleanupWarning, match=message):
            step()
    interop.drain()
    assert not mr.freed


def test_a_failed_wait_in_drain_raises_and_keeps_the_block():
    mr, reader = Recording(interop.DeviceMemoryResource()), interop.Stream()
    with cuda.Latch(reader):
        mr.allocate(SIZE).record_stream(reader)
        with sim.failing("cuEventQuery", 3), pytest.raises(interop.CUDAError):
            interop.drain()
    interop.drain()
    assert len(mr.freed) == 1


@pytest.mark.parametrize("call", ["cuUserObjectCreate", "cuGraphRetain", "cuStreamGetCaptureInfo"])
def test_a_failure_to_join_a_graph(call):
    mr, stream = Recording(interop.DeviceMemoryResource()), interop.Stream()
    with mr.allocate(SIZE) as buffer, Graph(stream) as graph:
        with sim.failing(call), pytest.raises(interop.CUDAError, match=call):
            buffer.record_stream(stream)
    interop.drain()
    assert len(mr.freed) == 1
    graph.destroy()


@pytest.mark.children
@pytest.mark.parametrize(
    "call",
    ["cuDevicePrimaryCtxRetain", "cuCtxPush", "cuCtxGetDevice", "cuMemPoolCreate", "cuMemPoolSet"],
)
def test_a_failure_while_starting_can_be_retried(call):
    process.run(f"""
        import interop, pytest
        from support import sim
        sim.load()
        with sim.failing("{call}"), pytest.raises(interop.CUDAError, match="{call}"):
            interop.empty(8, "uint8")
        interop.empty(8, "uint8").fill(1)
    """)
