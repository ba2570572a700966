"""GPU batches through a Channel, between real processes."""

import gc
import os
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from support import channels, cuda, process, sim
from support.cuda import SIZE, Graph, Latch
from support.layouts import LAYOUTS, base, on_gpu
from support.remote import Remote
from support.threads import eventually

import interop
from interop import Channel, _native
from interop._convert import parcels
from interop.sharing import ring

pytestmark = pytest.mark.children

TOOLS = """
    import numpy as np, interop
    from support import cuda
    cuda.prepare()
    stream = interop.Stream()
    def filled(value):
        buffer = interop.empty(cuda.SIZE, "uint8", stream=stream)
        buffer.fill(value)
        return buffer
"""


@pytest.fixture
def child(_lasting):
    yield _lasting
    _lasting("channel = None; interop.drain()")


@pytest.fixture(autouse=True)
def leaves_nothing():
    before = sim.library and sim.count("virtual")
    yield
    assert eventually(lambda: "interop-ring" not in Path("/proc/self/maps").read_text(), gc.collect)
    assert not sim.library or sim.count("virtual") == before


def filled(value, stream=None, size=SIZE):
    buffer = interop.empty(size, "uint8", stream=stream)
    buffer.fill(value)
    return buffer


def warm(capacity=SIZE):
    """A channel whose GPU memory is mapped, since that may wait for a latch."""
    channel = Channel(capacity)
    channel.send(filled(0)), channel.receive("numpy")
    return channel


def test_layouts_and_places(child):
    channel = Channel("8MiB")
    batch = {name: on_gpu(base(), cut)[1] for name, cut in LAYOUTS.items()}
    channel.send([batch, np.arange(3), interop.empty(0, "uint8")])
    code = """
        batch, host, empty = channel.receive("interop")
        result = {k: np.array(x) for k, x in batch.items()}, host.device_id, empty.device_id
        del batch, host, empty
    """
    seen, *places = child(code, channel=channel)
    assert places == [None, 0]
    assert all(np.array_equal(seen[name], cut(base())) for name, cut in LAYOUTS.items())


def test_send_does_not_wait_and_the_array_may_be_written_at_once(child):
    channel, stream = warm(), interop.Stream()
    child("", channel=channel)
    array = filled(0, stream)
    with Latch(stream, patience=10):
        array.fill(1)
        channel.send(array)
        array.fill(2)
        with pytest.raises(TimeoutError):
            child("channel.receive('numpy', 0.1)")
    assert child("result = set(channel.receive('numpy', 10))") == {1}


@pytest.mark.control
def test_control_a_batch_that_is_ready_once_its_copy_is_queued(child):
    channel, stream = warm(), interop.Stream()
    child("channel.send(filled(0)); channel.receive('numpy')", channel=channel)
    array, write = filled(1, stream), ring.Claim.write
    with Latch(stream, patience=10):
        with mock.patch.object(ring.Claim, "write", lambda claim, _=None: write(claim)):
            channel.send(array)
        assert child("result = set(channel.receive('numpy', 10))") == {0}


def read_behind_a_latch(child):
    """The receiver's copy is held up, while the sender wants the room."""
    channel = warm()
    child("channel.send(filled(1)); stream.sync()", channel=channel)
    with Latch(1, patience=10):
        received = channel.receive("interop", 10)
        code = "try: channel.send(filled(2), 0.3); stream.sync()\nexcept TimeoutError: result = 1"
        was_full = bool(child(code))
    seen = set(np.array(received))
    child("channel.send(filled(3), 10)" if was_full else "")  # though this process is idle
    return seen, was_full


def test_room_is_not_reused_before_the_receivers_gpu_has_read_it(child):
    assert read_behind_a_latch(child) == ({1}, True)


@pytest.mark.control
def test_control_room_that_is_freed_when_its_copy_is_queued(child, monkeypatch):
    gpu_bytes = parcels._gpu_bytes
    monkeypatch.setattr(parcels, "_gpu_bytes", lambda queue, _, *rest: gpu_bytes(queue, 0, *rest))
    assert read_behind_a_latch(child) == ({2}, False)


def test_a_slow_sender_does_not_hold_up_another_and_keeps_its_own_order(child):
    channel = warm("1MiB")
    slow, quick = cuda.independent_streams()
    child("channel.send(filled(0)); channel.receive('numpy')", channel=channel)
    first, second = filled(1, slow), filled(2, quick)
    with Latch(slow, patience=10):
        channel.send(first), channel.send(second), quick.sync()
        child("channel.send(filled(3))")
        assert child("result = channel.receive('numpy', 10)[0]") == 3
    assert [channel.receive("numpy", 10)[0] for _ in range(2)] == [1, 2]


def test_a_receiver_that_keeps_its_batches_does_not_starve_the_sender():
    channel, kept = Channel(SIZE), []
    for number in range(20):
        channel.send(filled(number), 10)
        kept.append(channel.receive("interop", 10))
    assert [set(np.array(each)) for each in kept] == [{n} for n in range(20)]


def test_batches_outlive_a_sender_that_exits_with_its_copy_still_queued(mortal):
    channel = Channel("1MiB")
    code = "channel.send(filled(1)); cuda.Latch(stream, 0.5); channel.send(filled(2))"
    mortal(f"{code}; channel.close(); del channel", channel=channel)
    assert mortal.end() == 0
    assert [set(each) for each in channels.everything(channel)] == [{1}, {2}]


@pytest.mark.parametrize("closes", [False, True])
def test_a_sender_that_is_killed_with_its_copy_still_queued(mortal, closes):
    channel = Channel(2 * SIZE)
    code = "channel.send(filled(1)); stream.sync(); cuda.Latch(stream, 30); channel.send(filled(2))"
    mortal(code + "; channel.close()" * closes, channel=channel)
    mortal.end("kill")
    assert set(channel.receive("numpy", 10)) == {1}
    with pytest.raises(ConnectionResetError, match="has died"):
        channel.receive("numpy", 10)
    channel.send(filled(3, size=2 * SIZE), 10)


def test_a_channel_that_is_dropped_under_its_copy_waits_for_it_elsewhere():
    channel, stream = warm(), interop.Stream()
    array = filled(1, stream)
    with Latch(stream):
        channel.send(array)
        del channel
        assert "interop-ring" in Path("/proc/self/maps").read_text()
    stream.sync()


def run_trial(*words, **options):
    result = process.python("-m", "support.channels", *words, **options)
    assert not result.returncode and not result.stderr, result.stderr
    return result.stdout


def test_peers_that_are_killed_at_random():
    assert "every error came" in run_trial("kills", 6)


def test_two_senders_and_two_receivers_with_delays():
    assert "(2000, 0, 4)" in run_trial("soak", 2000, "interop", "numpy")


def test_a_process_that_cannot_use_the_gpu_leaves_the_batch():
    channel = Channel("1MiB")
    channel.send(filled(5))
    with Remote(gpu=False) as blind, pytest.raises(BufferError, match="GPU-.*CUDA_VISIBLE_DEV"):
        blind("channel.receive('numpy', 10)", channel=channel)
    assert set(channel.receive("numpy", 0)) == {5}


@pytest.mark.sim
def test_another_gpu_is_refused_by_name():
    channel = warm()
    other = interop.DeviceMemoryResource(1).allocate(8)
    with pytest.raises(BufferError, match="on GPU 1, but this channel carries arrays of GPU 0"):
        channel.send(other)
    with pytest.raises(
        BufferError, match=r"batch\[1\]: it is on GPU 1, and another array on GPU 0"
    ):
        channel.send([filled(1, size=8), other])


def test_a_capture_is_refused_and_survives():
    channel, stream = warm(), interop.Stream()
    array = filled(1, stream)
    with Graph(stream) as graph, pytest.raises(BufferError, match="graph capture"):
        channel.send(array)
    graph.destroy()


def test_a_capacity_that_the_gpu_lacks():
    with pytest.raises(interop.OutOfMemoryError, match="smaller capacity"):
        Channel("1TiB").send(filled(1))


@pytest.mark.sim
@pytest.mark.parametrize(
    "call", ["cuMemExport", "cuMemImport", "cuMemMap", "cuMemHostReg", "cuMemcpy", "cuStreamWriteV"]
)
def test_a_failure_of_the_driver_sends_nothing_and_leaks_nothing(call):
    channel, array = Channel(SIZE), filled(1)
    before = len(os.listdir("/proc/self/fd"))
    with sim.failing(call), pytest.raises(interop.CUDAError, match=call):
        channel.send(array)
    channel.send(filled(2), 10)
    assert set(channel.receive("numpy", 10)) == {2}
    assert len(os.listdir("/proc/self/fd")) <= before + 1  # the simulation's, for the mapping


def test_a_large_host_batch_goes_up_without_waiting_for_the_receivers_stream():
    channel, target = Channel("8MiB"), parcels._AS_BUFFERS.but(place=0, copy=True, may_refill=False)
    channel.send(np.ones(1 << 20)), parcels.receive(channel._member, target, 0).sync()
    channel.send({"x": np.full(1 << 20, 2, "int32")})
    with Latch(1):
        received = parcels.receive(channel._member, target, 0)["x"]
    assert _native.facts(received)[0] == 0 and (np.array(received) == 2).all()
