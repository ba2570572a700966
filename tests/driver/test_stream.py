"""interop.Stream, and what `stream=` takes."""

import pytest
from support import cuda, process
from support.cuda import Latch, RawStream

import interop


@pytest.mark.parametrize("kind", [interop.Stream, RawStream])
def test_wait(kind):
    first, second = kind(), interop.Stream()
    with Latch(first):
        second.wait(first)
        assert not cuda.is_idle(second)
    second.sync()
    assert cuda.is_idle(first)


def test_protocol():
    stream = interop.Stream(0)
    assert stream.__cuda_stream__() == (0, stream.handle) and stream.device_id == 0
    assert stream != interop.Stream() and stream != None  # noqa: E711


def test_close_drops_only_this_share():
    stream = interop.Stream()
    buffer, key = interop.empty(8, "uint8", stream=stream), hash(stream)
    stream.close()
    stream.close()
    for use in (stream.sync, stream.__cuda_stream__, lambda: buffer.fill(0, stream=stream)):
        with pytest.raises(ValueError, match="closed"):
            use()
    buffer.fill(1)
    buffer.deallocation_stream.sync()
    assert hash(stream) == key and buffer.deallocation_stream == stream


@pytest.mark.parametrize("handle", [0, 1])
def test_default_handles(handle):
    assert interop.empty(1, "uint8", stream=handle).deallocation_stream.handle == 1


class Protocol:
    def __init__(self, answer):
        self.__cuda_stream__ = lambda: answer


@pytest.mark.parametrize(
    ("stream", "error", "cause"),
    [
        ("default", TypeError, "__cuda_stream__ or an integer handle, not str"),
        (1.0, TypeError, "not float"),
        (True, TypeError, "not bool"),
        (-1, ValueError, "negative"),
        (3, ValueError, "not a CUDA stream"),
        (4096, ValueError, "not a CUDA stream"),
        (Protocol((1, 0)), TypeError, r"\(0, handle\)"),
        (Protocol(0), TypeError, r"\(0, handle\)"),
    ],
)
def test_a_bad_stream_leaves_the_buffer_open(stream, error, cause):
    buffer = interop.empty(1, "uint8")
    with pytest.raises(error, match=cause):
        buffer.close(stream)
    assert not buffer.is_closed


@pytest.mark.children
def test_other_threads_run_while_the_driver_makes_room_for_streams():
    """A GPU waits for its running kernels at about every 43rd stream."""
    process.run("""
        import threading, interop
        from support import cuda
        cuda.prepare()
        with cuda.Latch(interop.Stream()) as latch:
            threading.Timer(0.2, latch.open).start()
            streams = [interop.Stream() for _ in range(100)]
    """)
