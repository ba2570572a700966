"""Ctrl-C that lands in cleanup reaches the program, and costs no memory."""

import signal

import pytest
from support import process
from support.resources import Recording


def some_bytecode():
    return [str(number) for number in range(10)]


@pytest.mark.parametrize("end", ["close", "drop"])
def test_ctrl_c_inside_deallocate_waits_for_its_end(end):
    class Struck(Recording):
        def deallocate(self, ptr, size, *, stream=None):
            signal.raise_signal(signal.SIGINT)
            super().deallocate(ptr, size, stream=stream)

    mr, handler = Struck(), signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        mr.allocate(8).close() if end == "close" else mr.allocate(8)
        some_bytecode()
    assert len(mr.freed) == 1 and signal.getsignal(signal.SIGINT) is handler


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit])
def test_an_interrupt_or_exit_raised_in_deallocate_is_no_warning(error):
    class Leaving(Recording):
        def deallocate(self, ptr, size, *, stream=None):
            super().deallocate(ptr, size, stream=stream)
            raise error

    with pytest.raises(error):
        Leaving().allocate(8).close()
        some_bytecode()


def test_a_second_ctrl_c_ends_a_deallocate_that_hangs():
    class Hanging(Recording):
        def deallocate(self, ptr, size, *, stream=None):
            super().deallocate(ptr, size, stream=stream)
            for _ in range(5):
                presses.append(signal.raise_signal(signal.SIGINT))
                some_bytecode()

    presses = []
    with pytest.raises(KeyboardInterrupt):
        Hanging().allocate(8).close()
        some_bytecode()
    assert len(presses) == 1


@pytest.mark.children
def test_none_of_300_is_lost():
    program = """
        import os, signal, threading, time, interop
        from support.resources import Recording
        mr, caught = Recording(), 0
        def churn(deadline):  # in Python 3.13.0, Ctrl-C at the end of a loop can skip its `except`
            while time.monotonic() < deadline:
                mr.allocate(8).close()
        for press in range(300):
            timer = threading.Timer(0.002 + press * 1e-6, os.kill, (os.getpid(), signal.SIGINT))
            deadline = time.monotonic() + 5
            try:
                timer.start()
                churn(deadline)
                break
            except KeyboardInterrupt:
                caught += 1
        before = len(mr.freed)
        mr.allocate(8).close()
        print(caught, len(mr.freed) - before)
    """
    assert process.run(program) == "300 1\n"
