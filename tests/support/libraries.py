"""Every producer and consumer route, behind one interface each. Needs a GPU."""

import contextlib
import functools

import pytest

import interop
from support import cuda
from support.cuda import SIZE

cupy = pytest.importorskip("cupy")
torch = pytest.importorskip("torch")
jax = pytest.importorskip("jax")
numba = pytest.importorskip("numba.cuda")
core = pytest.importorskip("cuda.core")
rmm = pytest.importorskip("rmm")


@numba.jit
def numba_copy(target, source):
    target[numba.grid(1)] = source[numba.grid(1)]


class Producer:
    """allocate() gives the library's own object and its address, from a pool that reuses memory."""

    names_stream = False

    def current(self):
        return contextlib.nullcontext()

    def wrap(self, native):
        with self.current():
            return interop.wrap(native, stream=self.stream if self.names_stream else None)


class Ours(Producer):
    def __init__(self, resource):
        self.mr, self.stream = resource(), interop.Stream()

    def allocate(self):
        buffer = self.mr.allocate(SIZE, stream=self.stream)
        return buffer, buffer.handle


class FromCupy(Producer):
    def __init__(self):
        self.stream = cupy.cuda.Stream(non_blocking=True)

    def current(self):
        return self.stream

    def allocate(self):
        with self.stream:
            array = cupy.empty(SIZE, "uint8")
        return array, array.data.ptr


class FromTorch(Producer):
    def __init__(self):
        self.stream = torch.cuda.Stream()

    def current(self):
        return torch.cuda.stream(self.stream)

    def allocate(self):
        with self.current():
            tensor = torch.empty(SIZE, dtype=torch.uint8, device="cuda")
        return tensor, tensor.data_ptr()


class FromNumba(Producer):
    def __init__(self, bound):
        self.stream, self._bound = numba.stream(), bound

    def allocate(self):
        array = numba.device_array(SIZE, "uint8", stream=self.stream if self._bound else 0)
        return array, array.device_ctypes_pointer.value


class FromCore(Producer):
    def __init__(self, names_stream):
        self._device = core.Device(0)
        self._device.set_current()
        self.stream, self.names_stream = self._device.create_stream(), names_stream

    def allocate(self):
        buffer = self._device.allocate(SIZE, stream=self.stream)
        return buffer, int(buffer.handle)


class FromRmm(Producer):
    def __init__(self, names_stream):
        self.stream, self.names_stream = interop.Stream(), names_stream

    @staticmethod
    @functools.cache
    def _pool():
        return rmm.mr.CudaAsyncMemoryResource()

    def allocate(self):
        stream = rmm.pylibrmm.stream.Stream(self.stream)
        buffer = rmm.DeviceBuffer(size=SIZE, stream=stream, mr=self._pool())
        return buffer, buffer.ptr


PRODUCERS = {
    "device": lambda: Ours(interop.DeviceMemoryResource),
    "pinned": lambda: Ours(interop.PinnedMemoryResource),
    "managed": lambda: Ours(interop.ManagedMemoryResource),
    "cupy": FromCupy,
    "torch": FromTorch,
    "numba": lambda: FromNumba(bound=True),
    "numba, unbound": lambda: FromNumba(bound=False),
    "cuda.core": lambda: FromCore(names_stream=True),
    "cuda.core, unnamed": lambda: FromCore(names_stream=False),
    "rmm": lambda: FromRmm(names_stream=True),
    "rmm, unnamed": lambda: FromRmm(names_stream=False),
}


class Consumer:
    """take() imports on the consumer's stream. read() queues a read, and returns how to get it."""

    def __init__(self, route):
        self._route = route

    def hold(self):
        return cuda.Latch(self.stream)

    def read(self, array):
        seen = cuda.read(self.stream, self.address(array))
        return lambda: seen


class IntoCupy(Consumer):
    def __init__(self, route):
        super().__init__(route)
        self.stream = cupy.cuda.Stream(non_blocking=True)

    def take(self, source):
        with self.stream:
            return self._route(source)

    def address(self, array):
        return array.data.ptr


class IntoTorch(Consumer):
    def __init__(self, route):
        super().__init__(route)
        self.stream = torch.cuda.Stream()

    def take(self, source):
        with torch.cuda.stream(self.stream):
            return self._route(source)

    def address(self, tensor):
        return tensor.data_ptr()


class IntoNumba(Consumer):
    def __init__(self, route):
        super().__init__(route)
        self.stream = numba.stream()
        self._seen = numba.device_array(SIZE, "uint8")

    def take(self, source):
        return self._route(source, self.stream)

    def address(self, array):
        view = core.utils.StridedMemoryView
        if numba.devicearray.is_cuda_ndarray(array):
            return array.device_ctypes_pointer.value
        return view.from_dlpack(array, stream_ptr=cuda.handle_of(self.stream)).ptr

    def read(self, array):
        numba_copy[SIZE // 256, 256, self.stream](self._seen, array)
        return self._seen.copy_to_host


class IntoJax(Consumer):
    """JAX hides its stream, so it is held through a second operand that is not ready yet."""

    _add = jax.jit(lambda array, zero: array + zero)

    def __init__(self, route):
        super().__init__(route)
        self.stream = interop.Stream()
        self._zero = interop.empty((), "uint8", stream=self.stream)
        self._zero.fill(0)

    def take(self, source):
        return self._route(source)

    def address(self, array):
        return array.unsafe_buffer_pointer()

    def read(self, array):
        result = IntoJax._add(array, self._zero.to_jax())
        return lambda: jax.device_get(result)


CONSUMERS = {
    "to_cupy": lambda: IntoCupy(interop.Buffer.to_cupy),
    "cupy.from_dlpack": lambda: IntoCupy(cupy.from_dlpack),
    "cupy.asarray": lambda: IntoCupy(cupy.asarray),
    "to_torch": lambda: IntoTorch(interop.Buffer.to_torch),
    "torch.from_dlpack": lambda: IntoTorch(torch.from_dlpack),
    "torch.as_tensor": lambda: IntoTorch(torch.as_tensor),
    "to_numba": lambda: IntoNumba(lambda buffer, stream: buffer.to_numba(stream=stream)),
    "as_cuda_array": lambda: IntoNumba(lambda source, _: numba.as_cuda_array(source)),
    "kernel argument": lambda: IntoNumba(lambda source, _: source),
    "to_jax": lambda: IntoJax(interop.Buffer.to_jax),
    "jax.from_dlpack": lambda: IntoJax(jax.numpy.from_dlpack),
    "jax.asarray": lambda: IntoJax(jax.numpy.asarray),
}


# For each: turns a NumPy array into one of its own, on the GPU.
MAKERS = {
    "cupy": cupy.array,
    "torch": lambda array: torch.from_numpy(array.copy()).cuda(),
    "numba": lambda array: numba.to_device(array),
    "numba on a stream": lambda array: interop.wrap(array).to_numba(
        stream=numba.stream(), copy=True
    ),
    "jax": lambda array: jax.device_put(array),
    "buffer": lambda array: interop.wrap(array).copy(
        stream=interop.Stream(), mr=interop.default_resource()
    ),
}
