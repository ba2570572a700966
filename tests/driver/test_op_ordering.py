"""The waits around an op's body."""

import numpy
import pytest
from support import cuda, sim
from support.cuda import SIZE, Latch, independent_streams
from support.ops import like

import interop


def filled(stream, value):
    buffer = interop.empty(SIZE, "uint8", stream=stream)
    buffer.fill(value)
    cuda.sync()
    return buffer


class Foreign:
    """Another library's array, on a stream that it names."""

    def __init__(self, buffer, stream):
        self.buffer = buffer
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": (SIZE,),
            "typestr": "|u1",
            "data": (buffer.handle, False),
            "stream": stream.handle,
        }


@interop.op(out=like)
def second(stream, out, _first, x):
    out.copy_from(x, stream=stream)


@pytest.mark.parametrize("layout", [slice(None), slice(None, None, -1)])
def test_an_input_on_another_stream_is_waited_for(layout):
    theirs, ours = independent_streams()
    first, x = filled(ours, 0), filled(theirs, 0)
    second(first, x[layout]).sync()
    with Latch(theirs):
        x.fill(1)
        result = second(first, x[layout])
        assert not cuda.becomes_idle(ours, 0.02)
    assert result.deallocation_stream == ours and numpy.array(result).all()


@pytest.mark.parametrize("how", ["dropped", "overwritten"])
def test_an_input_is_safe_on_its_own_stream_once_the_call_returns(how):
    ours, theirs = independent_streams()
    first, x = filled(ours, 0), filled(theirs, 1)
    with Latch(ours):
        result = second(first, x if how == "dropped" else Foreign(x, theirs))
        if how == "dropped":
            del x
            x = interop.empty(SIZE, "uint8", stream=theirs)
        cuda.write(theirs, x.handle, 9)
        cuda.becomes_idle(theirs, 0.02)
    assert (numpy.array(result) == 1).all()


@pytest.mark.control
def test_control_a_bare_pointer_is_overwritten():
    ours, theirs = independent_streams()
    x = filled(theirs, 1)
    with sim.expecting("race"):
        with Latch(ours):
            seen = cuda.read(ours, x.handle)
            cuda.write(theirs, x.handle, 9)
            cuda.sync(theirs)
        cuda.sync()
    assert (seen == 9).all()


def test_the_callers_stream_waits_for_another_that_the_body_used():
    other, ours = independent_streams()

    @interop.op(out=like)
    def elsewhere(stream, out, x):
        out.__dlpack__(stream=other.handle)
        cuda.write(other, out.handle, 5)

    with Latch(other):
        result = elsewhere(interop.empty(SIZE, "uint8", stream=ours))
        seen = cuda.read(ours, result.handle)
        assert not cuda.becomes_idle(ours, 0.02)
    cuda.sync()
    assert (seen == 5).all()


def test_a_written_input_is_ready_on_its_own_stream():
    ours, theirs = independent_streams()
    first, x = filled(ours, 0), filled(theirs, 0)
    mark = interop.op(out=None, writes="x")(lambda s, _, x: cuda.write(s, x.handle, 5))
    with Latch(ours):
        mark(first, x)
        seen = cuda.read(theirs, x.handle)
        cuda.becomes_idle(theirs, 0.02)
    cuda.sync()
    assert (seen == 5).all()


def test_a_host_op_waits_for_pinned_memory():
    stream = interop.Stream()
    pinned = interop.zeros(SIZE, "uint8", stream=stream, mr=interop.PinnedMemoryResource())
    Latch(stream, patience=0.05)
    cuda.write(stream, pinned.handle, 1)
    assert second(numpy.zeros(SIZE, "uint8"), pinned).all()


def test_inputs_in_two_places():
    host, device = numpy.zeros(SIZE, "uint8"), interop.zeros(SIZE, "uint8")
    with pytest.raises(ValueError, match="runs on the host.*input 1 is on GPU 0"):
        second(host, device)
    with pytest.raises(ValueError, match="runs on GPU 0.*input 1 is on the host"):
        second(device, host)


@pytest.mark.sim
def test_the_body_runs_in_the_first_inputs_context():
    seen = []
    look = interop.op(out=None)(lambda stream, *_: seen.append(cuda.current_context()))
    look(far := interop.empty(4, "uint8", device_id=1))
    assert seen == [int(cuda.primary(1))]
    with pytest.raises(ValueError, match="runs on GPU 1.*input 1 is on GPU 0"):
        look(far, interop.empty(4, "uint8"))
