"""A Channel from each library to each other."""

import numpy as np
import pytest
from support import channels, cuda, process
from support.cuda import Latch
from support.remote import Remote
from support.threads import eventually

import interop

torch, cupy = pytest.importorskip("torch"), pytest.importorskip("cupy")
LIBRARIES = ["numpy", "torch", "cupy", "jax", "numba", "interop"]


@pytest.mark.parametrize("target", LIBRARIES)
@pytest.mark.parametrize("source", LIBRARIES)
def test_it_gives_what_convert_gives(source, target):
    batch = {"large": channels.made(source, 1 << 18, 7), "labels": np.arange(3), "name": "x"}
    batch["small"] = [channels.made(source, size, size) for size in (1, 5, 100)]
    channel = interop.Channel("2MiB")
    channel.send(batch)
    ours, theirs = channel.receive(target, 10), interop.convert(batch, target, copy=True)
    for key in ("large", "labels"):
        assert type(ours[key]) is type(theirs[key]) and ours[key].dtype == theirs[key].dtype
        assert interop.wrap(ours[key]).device_id == interop.wrap(theirs[key]).device_id
    np.testing.assert_equal(interop.convert(ours, "numpy"), interop.convert(theirs, "numpy"))


def test_two_libraries_on_their_own_streams_are_read_in_order_and_neither_side_waits():
    channel, array = interop.Channel("1MiB"), cupy.zeros(1000, "float32")
    tensor, first, second = (
        torch.zeros(1000, device="cuda"),
        torch.cuda.Stream(),
        cupy.cuda.Stream(),
    )
    tensor.fill_(0), array.fill(9), channel.send([tensor, array]), channel.receive("torch")
    cuda.sync()
    with torch.cuda.stream(first), second, Latch(second.ptr):
        tensor.fill_(1), array.fill(2)
        channel.send([tensor, array])
        tensor.fill_(-1), array.fill(-1)
    cuda.sync()
    with torch.cuda.stream(first):
        with Latch(first.cuda_stream):
            received = channel.receive("torch", 10)
        assert [each.unique().tolist() for each in received] == [[1], [2]]


def late_reader(records):
    channel, side = interop.Channel("1MiB"), cuda.independent(torch.cuda.Stream, 1)
    seen = torch.zeros(1000, device="cuda").fill_(0)
    channel.send(torch.ones(1000, device="cuda"))
    received = channel.receive("torch", 10)
    cuda.sync()
    with Latch(side.cuda_stream):
        with torch.cuda.stream(side):
            seen.copy_(received)
        if records:
            received.record_stream(side)
        del received
        junk = [torch.empty(1000, device="cuda").fill_(2) for _ in range(64)]
        cuda.sync(1)
        del junk
    cuda.sync()
    return seen.unique().tolist()


def test_record_stream_works_on_what_is_received():
    assert late_reader(True) == [1]


@pytest.mark.control
def test_control_a_reader_that_does_not_record_its_stream():
    assert late_reader(False) == [2]


def test_sparse_matrices_stay_on_the_gpu():
    from cupyx.scipy import sparse

    channel, matrix = interop.Channel("1MiB"), sparse.identity(4, "float32", "csr")
    channel.send(matrix)
    assert channel.receive("torch", 10).to_dense().equal(torch.eye(4, device="cuda"))


@pytest.mark.children
def test_every_pair_between_four_processes_with_delays():
    result = process.python("-m", "support.channels", "soak", 2000, *LIBRARIES)
    assert "(2000, 0, 36)" in result.stdout, result.stderr


@pytest.mark.children
@pytest.mark.whole_card
def test_the_gpus_memory_comes_back_after_its_sender_is_killed():
    def free():
        return cuda.call("cuMemGetInfo")[0]

    before, channel = free(), interop.Channel("4GiB")
    with Remote() as child:
        code = "import interop; channel.send(b := interop.zeros(8, 'uint8')); b.sync()"
        child(code, channel=channel), child.end("kill")
    assert not channel.receive("numpy", 10).any() and free() < before - (3 << 30)
    del channel
    assert eventually(lambda: free() > before - (1 << 30))
