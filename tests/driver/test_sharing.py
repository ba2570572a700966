"""Buffer.share() and SharedHandle.open(), between real processes."""

import os
import pickle
import signal
import socket

import numpy as np
import psutil
import pytest
from support import cuda, sim
from support.cuda import SIZE, Graph, Latch
from support.layouts import LAYOUTS, base, on_gpu
from support.remote import Remote
from support.resources import Cai
from support.threads import eventually

import interop
from interop.sharing import protocol, server
from interop.sharing.importer import _exporters

pytestmark = pytest.mark.children

TOOLS = """
    import numpy as np, psutil, interop
    from support import cuda
    cuda.prepare()
    stream = interop.Stream()
    mr = interop.TrackingResource(interop.DeviceMemoryResource(ipc_enabled=True))
"""
descriptors = psutil.Process().num_fds


@pytest.fixture
def mr():
    return interop.TrackingResource(interop.DeviceMemoryResource(ipc_enabled=True))


@pytest.fixture
def child(_lasting):
    yield _lasting
    _lasting("buffer = other = handle = None; interop.drain()")


def has_parted():
    """A pool stays imported for a moment after its last block, and so into the next test."""
    return eventually(lambda: not _exporters)


def filled(mr, value=1, stream=None):
    buffer = mr.allocate(SIZE, stream=stream)
    buffer.fill(value)
    return buffer


def is_reclaimed(mr):
    return eventually(lambda: mr.live_bytes == 0, interop.drain)


@pytest.mark.parametrize("reader", ["stream", "cuda.RawStream()"])
def test_an_idle_importer_gives_the_memory_back_unasked(mr, child, reader):
    buffer = filled(mr)
    code = f"buffer = handle.open(); other = {reader}; buffer.record_stream(other)"
    child(f"{code}; cuda.Latch(other, patience=0.2); del buffer", handle=buffer.share())
    buffer.close()
    assert eventually(lambda: mr.live_bytes == 0)


def test_a_spawned_child_needs_no_set_up_and_writes_the_same_bytes(mr):
    buffer = filled(mr)
    with Remote() as bare:
        code = "b = handle.open(); result = b.__array__(copy=True).sum(); b.fill(2); b.sync()"
        assert bare(code, handle=buffer.share()) == SIZE
        assert (np.array(buffer) == 2).all()
        assert bare.end() == 0
    buffer.close()
    assert is_reclaimed(mr)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(mr, child, layout):
    _, original = on_gpu(base(), LAYOUTS[layout], mr)
    cut = LAYOUTS[layout](base())
    with original.view(readonly=True).share() as handle:
        code = "with handle.open() as b: result = np.array(b), b.strides, b.readonly"
        for seen, strides, readonly in (
            child(code, handle=handle),
            (np.array(own := handle.open()), own.strides, own.readonly),
        ):
            assert np.array_equal(seen, cut) and (strides, readonly) == (cut.strides, True)
    child("interop.drain()")


def test_wrapped_memory_from_the_pool(mr, child):
    part = filled(mr, 7).view(offset=1000)
    with interop.wrap(Cai(part)).share() as handle:
        assert child("result = np.array(handle.open())", handle=handle).tolist() == [7] * (
            SIZE - 1000
        )
    child("interop.drain()")


def early_reader(mr, child, declared, stream="stream"):
    writer, buffer = interop.Stream(), filled(mr, 0, interop.Stream())
    child("handle.open().sync(); interop.drain()", handle=buffer.share())
    cuda.sync()
    with Latch(writer, patience=10):
        if declared:
            buffer.record_stream(writer)
        cuda.write(writer, buffer.handle, 1)
        reading = f"""
            buffer = handle.open({stream})
            seen = cuda.read({stream} or 1, buffer.handle)
            result = cuda.becomes_idle({stream} or 1, {0.1 if declared else 3})
        """
        assert child(reading, handle=buffer.share()) != declared
        buffer.deallocation_stream.sync()  # the producer's own stream waits for nothing
    cuda.sync()
    return child("cuda.sync(); buffer.close(); interop.drain(); result = set(seen.tolist())")


@pytest.mark.parametrize("stream", ["stream", "None"])
def test_the_importer_waits_for_the_producer_on_the_device(mr, child, stream):
    assert early_reader(mr, child, declared=True, stream=stream) == {1}


@pytest.mark.control
def test_control_an_importer_that_does_not_wait(mr, child):
    assert early_reader(mr, child, declared=False) == {0}


def late_reader(mr, child, reader):
    producer = interop.Stream()
    [filled(mr, 0, producer) for _ in range(2)]
    buffer = filled(mr, 1, producer)
    reading = f"""
        buffer, other = handle.open(stream), handle.open(stream)
        raw = cuda.RawStream()
        cuda.sync()
        latch = cuda.Latch({reader}, patience=10)
        seen = cuda.read({reader}, buffer.handle)
        buffer.close()
    """
    child(reading, handle=buffer.share())
    if reader == "stream":
        child("other.close()")
    else:  # as if the exporter had not waited: the loans end, though the mapping stays
        name = buffer.share()._ticket["name"]
        ending = "[*interop.sharing.importer._exporters.values()][0]._client.give_back(name)"
        child(f"{ending}; interop.drain()", name=name)
    buffer.close()
    eventually(lambda: not mr.live_bytes, interop.drain, 0.2 if reader == "stream" else 3)
    filled(mr, 2, producer).sync()
    code = "latch.open(); cuda.sync(); other.close(); interop.drain()"
    return child(f"{code}; result = set(seen.tolist()), latch.timed_out")


def test_the_exporters_free_waits_for_a_late_reader(mr, child):
    assert late_reader(mr, child, "stream") == ({1}, False)
    assert is_reclaimed(mr)


@pytest.mark.control
def test_control_a_free_that_does_not_wait(mr, child):
    assert late_reader(mr, child, "raw") == ({2}, False)


def test_ending_a_loan_waits_for_no_other_work(mr, child):
    buffer = filled(mr)
    child("buffer = handle.open(stream); stream.sync()", handle=buffer.share())
    buffer.close()
    child("with cuda.Latch(cuda.RawStream()): buffer.close()")
    assert is_reclaimed(mr)
    child("cuda.sync()")


def test_two_processes_that_wait_for_each_other(mr, child):
    stream, mine = interop.Stream(), filled(mr, 0)
    child("other = mr.allocate(cuda.SIZE, stream=stream); latch = cuda.Latch(stream, 10)")
    with Latch(stream, patience=10):
        mine.fill(1, stream=stream)
        ours, theirs = mine.share(), child("other.fill(2); result = other.share()").open(stream)
        child("buffer = handle.open(stream); latch.open()", handle=ours)
    eventually(lambda: cuda.is_idle(stream), lambda: child("cuda.is_idle(stream)"))
    assert child("result = np.array(buffer).max(), latch.timed_out") == (1, False)
    assert (np.array(theirs) == 2).all()
    child("buffer.close(); interop.drain()")


@pytest.mark.sim
def test_a_pool_is_imported_once_for_a_run_of_handles(mortal, monkeypatch):
    monkeypatch.setattr("interop.sharing.importer._LINGER", 3)
    handles = mortal("result = other = [mr.allocate(8).share() for _ in range(3)]")
    before = sim.count("cuMemPoolImportFrom")
    for handle in handles:
        handle.open().close(), interop.drain()
    assert sim.count("cuMemPoolImportFrom") == before + 1
    monkeypatch.undo()
    assert has_parted()


def test_never_opened(mr, child):
    buffer = filled(mr)
    handle = buffer.share()
    child("", handle=handle)
    buffer.close(), interop.drain()
    assert mr.live_bytes == SIZE and (np.array(handle.open()) == 1).all()
    copied = pickle.loads(pickle.dumps(handle))
    handle.close(), handle.close()
    assert is_reclaimed(mr)
    for attempt in (lambda: child("handle.open()"), copied.open):
        with pytest.raises(BufferError, match="has released .* Keep the Buffer"):
            attempt()
    for attempt in (handle.open, lambda: pickle.dumps(handle)):
        with pytest.raises(ValueError, match="closed"):
            attempt()


def test_opened_twice_and_by_two(mr, child, mortal):
    with filled(mr, 5) as buffer:
        for importer in (child, mortal):
            importer("buffer, other = handle.open(), handle.open()", handle=buffer.share())
    for importer, name in [
        (child, "buffer"),
        (mortal, "other"),
        (child, "other"),
        (mortal, "buffer"),
    ]:
        interop.drain()
        assert mr.live_bytes == SIZE
        code = f"result = np.array({name}).sum(); {name}.close(); interop.drain()"
        assert importer(code) == 5 * SIZE
    assert is_reclaimed(mr)


def test_no_descriptor_is_leaked_or_spent_on_each_buffer(mr, child):
    def share(count):
        stream, other = interop.Stream(), interop.Stream()
        buffers = [filled(mr, 1, stream) for _ in range(count)]
        [buffer.record_stream(other) for buffer in buffers[::2]]
        with Latch(stream, patience=5):
            handles = [buffer.share() for buffer in buffers * 2]
            child("buffer = [handle.open(stream) for handle in handles]", handles=handles[:count])
        cuda.sync()
        return child("stream.sync(); result = psutil.Process().num_fds()")

    def counts():
        child("buffer = None; interop.drain()")
        assert is_reclaimed(mr) and eventually(lambda: not server.running._importers)
        return descriptors(), child("result = psutil.Process().num_fds()")

    assert has_parted()
    few = share(2)
    before = counts()
    assert share(40) == few
    assert counts() == before


@pytest.mark.parametrize("how", ["exit", "terminate", "kill"])
def test_an_importer_that_ends(mr, mortal, how):
    buffer = filled(mr, 3)
    buffer.share().close()
    assert eventually(lambda: not server.running._importers)
    before = descriptors()
    mortal("buffer = handle.open(stream); cuda.Latch(stream, 0.5)", handle=buffer.share())
    assert mortal.end(how) == {"exit": 0, "terminate": -15, "kill": -9}[how]
    assert (np.array(buffer) == 3).all()
    buffer.close()
    assert is_reclaimed(mr) and eventually(lambda: descriptors() <= before)


@pytest.mark.parametrize("how", ["exit", "kill"])
def test_an_exporter_that_has_gone(mortal, how):
    handle = mortal(
        "buffer = mr.allocate(64); buffer.fill(4); buffer.sync(); result = buffer.share()"
    )
    opened = handle.open()
    opened.sync(), mortal.end(how)
    for _ in ("on the old connection", "on a new one"):
        with pytest.raises(BufferError, match=f"process {mortal.process.pid}, has gone"):
            handle.open()
        assert opened.is_closed or (np.array(opened) == 4).all()
        opened.close(), interop.drain()


def test_an_exporter_that_dies_before_its_work_is_done(mortal):
    code = """
        buffer = mr.allocate(64, stream=stream)
        cuda.Latch(stream, 30), buffer.fill(1)
        result = buffer.share()
    """
    stream = interop.Stream()
    opened = mortal(code).open(stream)
    assert not cuda.is_idle(stream)
    with pytest.warns(interop.CleanupWarning, match="incomplete"):
        mortal.end("kill")
        assert cuda.becomes_idle(stream, 10)
        interop.drain()
    for use in (opened.sync, opened.__dlpack__, lambda: np.array(opened)):
        with pytest.raises(BufferError, match="ended before it had finished writing"):
            use()


def test_a_forked_child_does_not_stand_in_for_a_dead_exporter(mortal):
    code = """
        import os, time, warnings
        buffer = mr.allocate(64)
        result = buffer.share()
        with warnings.catch_warnings(action="ignore"):
            if not (result := (result, os.fork()))[1]:
                time.sleep(20), os._exit(0)
    """
    handle, forked = mortal(code)
    try:
        mortal.process.kill()
        assert eventually(lambda: not mortal.process.is_alive())
        with pytest.raises(BufferError, match="has gone"):
            handle.open()
    finally:
        os.kill(forked, signal.SIGKILL)


@pytest.mark.parametrize("connected", [False, True])
def test_an_exporter_that_does_not_answer(mortal, monkeypatch, connected):
    handle = mortal(
        "buffer = mr.allocate(64); buffer.fill(4); buffer.sync(); result = buffer.share()"
    )
    monkeypatch.setattr("interop.sharing.client.PATIENCE", 1)
    kept = [handle.open()] * connected
    interop.drain()
    psutil.Process(mortal.process.pid).suspend()
    assert eventually(lambda: psutil.Process(mortal.process.pid).status() == "stopped")
    with pytest.raises(TimeoutError, match="did not answer within 1 seconds"):
        handle.open()
    psutil.Process(mortal.process.pid).resume()
    assert (np.array(handle.open()) == 4).all()
    kept.clear(), interop.drain(), mortal("buffer.close()")
    assert eventually(lambda: mortal("interop.drain(); result = mr.live_bytes") == 0)


def ask(address, name):
    with protocol.new_socket() as connection:
        connection.settimeout(10)
        connection.connect(address)
        try:
            connection.send(protocol.REQUEST.pack(protocol.OPEN, name, 0))
            answer, received, _, _ = socket.recv_fds(connection, 256, 2)
        except ConnectionError:
            return b"", []
        return answer, received


def test_only_the_handle_opens_it(mr):
    handle = filled(mr).share()
    ticket = handle._ticket
    assert ask(ticket["address"], bytes(16)) == (protocol.GONE, [])
    assert repr(ticket["name"]) not in repr(handle) and ticket["name"].hex() not in repr(handle)
    with protocol.new_socket() as connection:
        connection.connect(ticket["address"])
        connection.send(b"nonsense")
        assert connection.recv(16) == b""
    assert (np.array(handle.open()) == 1).all()


def test_another_user_is_refused_in_both_directions(mr, child, monkeypatch):
    ours, theirs = filled(mr).share(), child("buffer = mr.allocate(8); result = buffer.share()")
    someone_else = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: someone_else)
    assert ask(ours._ticket["address"], ours._ticket["name"]) == (b"", [])
    with pytest.raises(BufferError, match="another user"):
        theirs.open()


def test_refusals(mr, child):
    theirs = child("buffer = mr.allocate(8); result = buffer.share()")
    for buffer in (
        interop.empty(8, "uint8"),
        interop.wrap(b"abc"),
        interop.PinnedMemoryResource().allocate(8),
        interop.VirtualMemoryResource().allocate(8),
        theirs.open(),
    ):
        with pytest.raises(BufferError, match=r"DeviceMemoryResource\(ipc_enabled=True\)"):
            buffer.share()
    stream = interop.Stream()
    buffer = mr.allocate(8, stream=stream)
    with Graph(stream) as graph:
        for attempt in (buffer.share, lambda: theirs.open(stream)):
            with pytest.raises(BufferError, match="during a graph capture"):
                attempt()
    graph.destroy()
    with buffer.share(), pytest.raises(BufferError, match="may still be shared"):
        buffer.release()
    with pytest.raises(pickle.UnpicklingError, match="same release"):
        interop.SharedHandle(theirs._ticket | {"version": 2})
    with pytest.raises(BufferError, match="cannot see.*CUDA_VISIBLE_DEVICES"):
        interop.SharedHandle(theirs._ticket | {"gpu": b"x" * 16}).open()
    with Remote(gpu=False) as blind, pytest.raises(interop.CUDAError, match="no usable GPU"):
        blind("handle.open()", handle=theirs)


@pytest.mark.sim
@pytest.mark.parametrize(
    "call", ["cuMemPoolImportFrom", "cuMemPoolImportPointer", "cuPointerGet", "cuStreamWaitValue"]
)
def test_a_failure_while_opening_leaks_nothing(child, call):
    code = "latch = cuda.Latch(stream); result = (buffer := mr.allocate(8, stream=stream)).share()"
    interop._native.board_descriptor()  # made once, by whichever test is first
    assert has_parted()
    handle, before = child(code), descriptors()
    with sim.failing(call), pytest.raises(interop.CUDAError, match=call):
        handle.open()
    child("latch.open(); cuda.sync(); buffer.close()"), interop.drain()
    assert eventually(lambda: child("interop.drain(); result = mr.live_bytes") == 0)
    assert eventually(lambda: descriptors() <= before)
