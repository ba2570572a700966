"""Other threads for a test to run on."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor


def on_new_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result(60)


def delete_on_native_thread(consumer):
    """Runs a DLPack deleter on a thread that Python has never seen, while we keep the GIL."""
    libc, thread = ctypes.PyDLL(None), ctypes.c_ulong()
    start, argument = consumer.managed.deleter, ctypes.c_void_p(consumer.address)
    assert libc.pthread_create(ctypes.byref(thread), None, start, argument) == 0
    deadline = (ctypes.c_long * 2)(int(time.time()) + 10, 0)
    assert libc.pthread_timedjoin_np(thread, None, deadline) == 0, "the deleter wanted the GIL"


def eventually(condition, step=lambda: None, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        step()
        time.sleep(0.001)
    return condition()
