"""What a Channel carries, and its capacity, within one process and on the host."""

import collections
import dataclasses
import threading

import numpy
import pytest
from support.layouts import LAYOUTS, base

import interop
from interop import Channel
from interop.sharing import queue

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(slots=True)
class Sample:
    pixels: object
    name: str


def carried(batch, to="numpy"):
    channel = Channel("8MiB")
    channel.send(batch)
    return channel.receive(to, 0)


def test_containers_and_what_is_no_array_arrive_as_from_convert():
    array = numpy.arange(6.0)
    batch = {
        "twice": Pair(array, array),
        "sample": Sample(numpy.uint8([1, 2]), "cat"),
        "queue": collections.deque([numpy.empty((0, 3)), numpy.array(True)], 5),
        "words": numpy.array(["a", "b"]),
        "record": numpy.zeros(2, "i1,f8"),
        "rest": (None, numpy.float32(2), {1, 2}),
    }
    received = carried(batch)
    assert repr(received) == repr(interop.convert(batch, "numpy", copy=True))
    assert received["twice"].left is received["twice"].right
    assert received["twice"].left.flags.owndata
    assert [carried(each) for each in (None, "text", [])] == [None, "text", []]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout):
    array = LAYOUTS[layout](base())
    assert numpy.array_equal(carried(array), array)


def test_the_sender_may_write_its_array_at_once_and_the_receiver_keep_its_own():
    channel, array, kept = Channel(4000), numpy.empty(1000, "int32"), []
    for number in range(10):
        array[:] = number
        channel.send(array, 0)
        array[:] = -1
        kept.append(channel.receive("numpy", 0))
    assert [set(each) for each in kept] == [{number} for number in range(10)]


def test_sizes_that_vary_wrap_around_the_ring():
    channel, random, sent = Channel("3MiB"), numpy.random.default_rng(0), collections.deque()
    for number in range(600):
        array = numpy.full(random.integers(1 << 18), number, "int32")
        while True:
            try:
                channel.send(array, 0)
                break
            except TimeoutError:
                assert numpy.array_equal(channel.receive("numpy", 0), sent.popleft())
        sent.append(array)
        assert sum(each.nbytes for each in sent) <= 3 << 20


def test_a_batch_over_the_capacity_is_refused_and_the_channel_goes_on():
    channel = Channel("1MiB")
    for batch in (numpy.empty((1 << 20) + 1, "uint8"), bytes(3 << 20)):
        with pytest.raises(ValueError, match="over the channel's capacity of 1.* MiB"):
            channel.send(batch)
    channel.send(numpy.ones(1 << 20, "uint8"))
    assert channel.receive("numpy").all()


@pytest.mark.parametrize("timeout", [0, 0.01])
def test_a_time_out_loses_nothing(timeout):
    channel = Channel(16)
    with pytest.raises(TimeoutError, match="empty"):
        channel.receive("numpy", timeout)
    channel.send(numpy.int64([1, 2]), timeout)
    with pytest.raises(TimeoutError, match="full"):
        channel.send(numpy.int64([3]), timeout)
    assert channel.receive("numpy", timeout).tolist() == [1, 2]
    channel.send(numpy.int64([4]), timeout)
    assert channel.receive("numpy", timeout).tolist() == [4]


def test_it_is_also_full_once_every_slot_is_taken():
    channel = Channel()
    for number in range(queue.SLOTS):
        channel.send(number, 0)
    with pytest.raises(TimeoutError):
        channel.send(None, 0)
    assert [channel.receive("numpy") for _ in range(queue.SLOTS)] == [*range(queue.SLOTS)]


def test_a_batch_that_cannot_be_converted_stays_first_in_the_channel():
    channel = Channel()
    channel.send(numpy.array([{}, 1])), channel.send("next")
    with pytest.raises(TypeError, match="(?s)Python objects.*stays in the channel"):
        channel.receive("interop")
    assert channel.receive("numpy", 0).tolist() == [{}, 1] and channel.receive("numpy", 0) == "next"


def test_bad_input_is_named_and_sends_nothing():
    channel = Channel()
    for attempt, error, words in [
        (lambda: Channel(0), ValueError, "at least 1 byte"),
        (lambda: Channel("much"), ValueError, "capacity: 'much' is not a size"),
        (lambda: channel.send({"lock": threading.Lock()}), TypeError, "cannot be pickled"),
        (lambda: channel.send(1, -1), ValueError, "timeout"),
        (lambda: channel.receive("cuda"), ValueError, "is a device"),
    ]:
        with pytest.raises(error, match=words):
            attempt()
    with pytest.raises(TimeoutError):
        channel.receive("numpy", 0)


def test_after_close_comes_the_rest_and_then_the_end():
    channel = Channel()
    channel.send(1), channel.close(), channel.close()
    with pytest.raises(ValueError, match="closed"):
        channel.send(2)
    assert channel.receive("numpy") == 1
    for timeout in (0, None):
        with pytest.raises(EOFError):
            channel.receive("numpy", timeout)


def test_threads_share_one_copy():
    channel = Channel(64)

    def send(name):
        for number in range(300):
            channel.send((name, numpy.int64([number])), 20)

    senders = [threading.Thread(target=send, args=[name]) for name in "ab"]
    [each.start() for each in senders]
    seen = [channel.receive("numpy", 20) for _ in range(600)]
    for name in "ab":
        assert [int(x[0]) for who, x in seen if who == name] == [*range(300)]


def test_sparse_matrices(torch):
    sparse = pytest.importorskip("scipy.sparse")
    matrix = sparse.random(5, 4, 0.5, "csr", random_state=0)
    first, dense, last = carried([matrix, numpy.arange(3), matrix.tocoo()], "torch")
    assert (first.layout, last.layout, dense.tolist()) == (
        torch.sparse_csr,
        torch.sparse_coo,
        [0, 1, 2],
    )
    assert (carried(first) != matrix).nnz == 0 and (carried(last) != matrix).nnz == 0


def test_torchs_own_containers(torch):
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(3), torch.ones(2).neg()])
    received = carried({"packed": packed, "half": torch.ones(2).bfloat16()}, "torch")
    assert received["packed"].data.equal(packed.data) and received["half"].dtype == torch.bfloat16
    assert received["packed"].batch_sizes.equal(packed.batch_sizes)
    with pytest.raises(BufferError, match=r"batch\[0\].*detach"):
        carried([torch.ones(2, requires_grad=True) * 2])


def test_within_one_library_an_array_keeps_its_kind(torch):
    assert carried(torch.ones(1, requires_grad=True), "torch").requires_grad
    layer = carried(original := torch.nn.Linear(2, 2), "torch")
    layer(torch.ones(2)).sum().backward()
    assert type(layer.bias) is torch.nn.Parameter and layer.bias.grad.tolist() == [1, 1]
    assert carried(original.bias).tolist() == original.bias.tolist()
    assert carried(numpy.ma.array([1, 2], mask=[1, 0])).tolist() == [None, 2]


def test_frameworks_batches(torch):
    geometric, transformers = map(pytest.importorskip, ("torch_geometric", "transformers"))
    graph = geometric.data.Data(torch.rand(3, 2), torch.tensor([[0, 1], [1, 2]]), name="g")
    graphs = geometric.data.Batch.from_data_list([graph, graph])
    encoding = transformers.BatchEncoding({"input_ids": torch.arange(4)})
    ours, text = carried((graphs, encoding), "torch")
    assert type(ours) is type(graphs) and ours[1].x.equal(graph.x) and ours[1].name == "g"
    assert graphs.x.shape == (6, 2)
    assert type(text) is type(encoding) and text.input_ids.tolist() == [0, 1, 2, 3]


def test_jaxs_pytrees(jax):
    tree = jax.tree_util.Partial(numpy.add, jax.numpy.arange(3))
    assert carried({"tree": tree})["tree"](1).tolist() == [1, 2, 3]
    assert isinstance(carried(numpy.arange(3), "jax"), jax.Array)
