"""Streams, kernels and graphs made straight from the driver, behind interop's back."""

import contextlib
import ctypes
import functools
import sys
import time

import numpy as np
from cuda import bindings
from cuda.bindings import driver

from interop import _native
from interop._registry import streams

SIZE = 4096
PATIENCE = 3


def call(name, *arguments):
    status, *values = getattr(driver, name)(*arguments)
    assert not status, f"{name} failed with {status!r}"
    return values[0] if len(values) == 1 else values


def handle_of(stream):
    return stream if isinstance(stream, int) else int(stream.__cuda_stream__()[1])


@functools.cache
def primary(device=0):
    call("cuInit", 0)
    return call("cuDevicePrimaryCtxRetain", device)


def current_context():
    return int(call("cuCtxGetCurrent"))


def new_context():
    parameters = [None] * (bindings.__version__ >= "13")
    context = call("cuCtxCreate", *parameters, 0, 0)
    call("cuCtxPopCurrent")
    return context


@contextlib.contextmanager
def inside(context):
    call("cuCtxPushCurrent", context)
    try:
        yield
    finally:
        call("cuCtxPopCurrent")


@functools.cache
def _kernels(context):
    with open(__file__.replace("cuda.py", "kernels.ptx"), "rb") as source:
        module = call("cuModuleLoadData", source.read() + b"\0")
    names = ("latch", "set_bytes", "copy_bytes")
    # All at once, because loading a kernel waits for a latch that is running.
    return {name: call("cuModuleGetFunction", module, name.encode()) for name in names}


def _launch(name, stream, *values):
    function = _kernels(current_context())[name]
    arguments = (values, (ctypes.c_uint64,) * len(values))
    threads = 1 if name == "latch" else 256
    call("cuLaunchKernel", function, 1, 1, 1, threads, 1, 1, 0, handle_of(stream), arguments, 0)


def write(stream, pointer, value, size=SIZE):
    _launch("set_bytes", stream, pointer, value, size)


class _Pinned:
    """Slices of one pinned block, since allocating or freeing one may wait for a latch."""

    size = 32 << 20

    def __init__(self):
        with inside(primary()):
            address = call("cuMemHostAlloc", self.size, driver.CU_MEMHOSTALLOC_PORTABLE)
        self.bytes = np.ctypeslib.as_array((ctypes.c_uint8 * self.size).from_address(address))
        self.used = 0

    def take(self, size):
        if self.used + size > self.size:
            call("cuCtxSynchronize")
            self.used = 0
        taken = self.bytes[self.used : self.used + size]
        self.used += -(-size // 64) * 64
        taken[:] = 0
        return taken


pinned = functools.cache(_Pinned)


def prepare():
    call("cuCtxSetCurrent", primary())
    pinned()
    _kernels(current_context())


def read(stream, pointer, size=SIZE):
    """An array that holds the bytes once `stream` gets this far."""
    seen = pinned().take(size)
    _launch("copy_bytes", stream, seen.ctypes.data, pointer, size)
    return seen


def fetch(pointer, size=SIZE):
    """The bytes, once all work has finished."""
    sync()
    seen = read(1, pointer, size)
    sync()
    return seen


def sync(stream=None):
    call("cuCtxSynchronize") if stream is None else call("cuStreamSynchronize", handle_of(stream))


def is_idle(stream):
    return not driver.cuStreamQuery(handle_of(stream))[0]


def becomes_idle(stream, seconds):
    deadline = time.monotonic() + seconds
    while not is_idle(stream) and time.monotonic() < deadline:
        pass
    return is_idle(stream)


def are_independent(held, other):
    """Streams outnumber the GPU's hardware queues, and two that share one wait for each other."""
    scratch = pinned().take(2).ctypes.data
    with Latch(held):
        write(held, scratch, 0, 1)
        write(other, scratch + 1, 0, 1)
        independent = becomes_idle(other, 0.2)
    sync()
    return independent


def independent(make, *others):
    """A stream from `make` that neither waits for any of the others, nor holds one up."""
    while True:
        made = make()
        if all(are_independent(made, each) and are_independent(each, made) for each in others):
            return made


def independent_streams():
    first = _native.Stream()
    return first, independent(_native.Stream, first)


class Latch:
    """Holds a stream until the with-block ends. Fails if it had to give up waiting first."""

    disabled, made = False, 0

    def __init__(self, stream, patience=PATIENCE):
        Latch.made += 1
        self._flags = pinned().take(8).view(np.uint32)
        self._flags[0] = self.disabled
        _launch("latch", stream, self._flags.ctypes.data, int(patience * 1e9))

    @property
    def timed_out(self):
        return bool(self._flags[1])

    def open(self):
        self._flags[0] = 1

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        timed_out = self.timed_out
        self.open()
        assert (failure and failure is not AssertionError) or not timed_out, (
            "something waited for the latched stream"
        )


class RawStream:
    """A stream that interop knows only by its handle."""

    def __init__(self, blocking=False):
        self.handle = int(call("cuStreamCreate", 0 if blocking else 1))

    def __cuda_stream__(self):
        return 0, self.handle

    def destroy(self):
        if self.handle:
            call("cuStreamDestroy", self.handle)
        self.handle = None

    def __del__(self, is_finalizing=sys.is_finalizing):
        if not is_finalizing():  # by when this module may have been emptied
            self.destroy()


def capture_mode():
    """Global where it can be. Once JAX is on the GPU, a thread of its own queries its streams every
    five seconds, which ends any global capture, and JAX with it."""
    return "thread_local" if streams.library_hides_captures() else "global"


def driver_capture_mode():
    return driver.CUstreamCaptureMode(int(capture_mode() != "global"))


def torch_capture(graph, **options):
    return sys.modules["torch"].cuda.graph(graph, capture_error_mode=capture_mode(), **options)


class Graph:
    """Captures the with-block on a stream. If `announced`, as torch does."""

    def __init__(self, stream, announced=False):
        self._stream, self._announced = handle_of(stream), announced

    def __enter__(self):
        self._notice = self._announced and _native.CaptureNotice()
        call("cuStreamBeginCapture", self._stream, driver_capture_mode())
        if self._notice:
            self._notice.begun(self._stream)
        return self

    def __exit__(self, failure, *_):
        status, graph = driver.cuStreamEndCapture(self._stream)
        self._notice = None
        assert failure or not status, f"the capture did not survive: {status!r}"
        if not status:
            self._executable = call("cuGraphInstantiate", graph, 0)
            call("cuGraphDestroy", graph)

    def replay(self):
        call("cuGraphLaunch", self._executable, self._stream)

    def destroy(self):
        call("cuGraphExecDestroy", self._executable)


@functools.cache
def green_context():
    """The handle that a new green context converts to."""
    description = 0
    if b"Simulated" not in call("cuDeviceGetName", 64, 0):
        whole = call("cuDeviceGetDevResource", 0, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
        groups, _, _ = call("cuDevSmResourceSplitByCount", 1, whole, 0, 16)
        description = call("cuDevResourceGenerateDesc", groups, 1)
    return call("cuCtxFromGreenCtx", call("cuGreenCtxCreate", description, 0, 1))


class RawBlock:
    """Stream-ordered memory with no protection, for controls."""

    @staticmethod
    @functools.cache
    def _pool():
        properties = driver.CUmemPoolProps()
        properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        return call("cuMemPoolCreate", properties)

    def __init__(self, stream, size=SIZE):
        self._stream = handle_of(stream)
        self.handle = int(call("cuMemAllocFromPoolAsync", size, self._pool(), self._stream))

    def close(self):
        call("cuMemFreeAsync", self.handle, self._stream)
