"""Releases of wrapped memory in a tight loop, which share one look at each stream."""

import weakref

import pytest
from support import cuda, sim
from support.cuda import SIZE, Graph, Latch

import interop


class Owner:
    pass


def wrapped(memory, stream, count):
    """Buffers, their owners, and weak references to those."""
    owners = [Owner() for _ in range(count)]
    buffers = [
        interop.Buffer.from_handle(memory.handle, memory.size, owner=owner, stream=stream)
        for owner in owners
    ]
    return buffers, owners, [weakref.ref(owner) for owner in owners]


def alive(references):
    return sum(reference() is not None for reference in references)


@pytest.mark.parametrize("busy", ["recorded", "user"])
def test_no_owner_is_let_go_early(busy):
    memory, recorded, user = interop.empty(SIZE, "uint8"), interop.Stream(), interop.Stream()
    buffers, owners, references = wrapped(memory, recorded, 1000)
    [buffer.record_stream(user) for buffer in buffers]
    with Latch(recorded if busy == "recorded" else user):
        buffers.clear(), owners.clear()
        assert sum(share.held for share in interop.report().shares) == 1000 * SIZE
        assert alive(references) == 1000
    interop.drain()
    assert not alive(references)


def test_a_stream_found_idle_is_looked_at_again():
    memory, stream = interop.empty(SIZE, "uint8"), interop.Stream()
    early, _early_owners, _ = wrapped(memory, stream, 100)
    buffers, owners, references = wrapped(memory, stream, 100)
    early.clear()
    with Latch(stream):
        buffers.clear(), owners.clear(), interop.report()
        assert alive(references) == 100
    cuda.sync()


@pytest.mark.parametrize(("size", "most"), [(SIZE, 64), (16 << 20, 4), (65 << 20, 0)])
def test_little_waits_on_an_idle_stream(size, most):
    memory = interop.empty(size, "uint8")
    buffers, owners, references = wrapped(memory, interop.Stream(), 1000)
    buffers.clear(), owners.clear()
    assert alive(references) <= most


def test_a_few_releases_and_those_of_sole_owners_are_prompt():
    memory, stream = interop.empty(SIZE, "uint8"), interop.Stream()
    interop.drain()
    buffers, owners, references = wrapped(memory, stream, 16)
    buffers.clear(), owners.clear()
    assert not alive(references)
    buffers, owners, references = wrapped(memory, stream, 1000)
    owners.clear(), buffers.clear()
    assert not alive(references)


def test_a_capture_that_follows_survives():
    memory, stream = interop.empty(SIZE, "uint8"), interop.Stream()
    buffers, owners, references = wrapped(memory, stream, 50)
    buffers.clear(), owners.clear()
    with Graph(stream) as graph:
        interop.drain()
    graph.destroy()
    interop.drain()
    assert not alive(references)


@pytest.mark.sim
def test_the_driver_is_asked_once_for_many():
    memory = interop.empty(SIZE, "uint8")
    buffers, _owners, _ = wrapped(memory, interop.Stream(), 2000)
    before = sim.count("cuStreamQuery")
    buffers.clear()
    assert sim.count("cuStreamQuery") - before < 500
