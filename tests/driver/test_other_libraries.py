"""numba-cuda-mlir, a registered adapter's allocator, and `interop run --track`."""

import importlib.util
import signal

import pytest
from support import process

pytestmark = pytest.mark.children

MLIR = """
import numpy, interop
from numba_cuda_mlir import cuda
array = cuda.to_device(numpy.arange(4, dtype="f4"))
buffer = interop.wrap(array)
assert buffer.handle == array.device_ctypes_pointer.value
for back in (buffer.to_like(array), buffer.to_numba(stream=cuda.stream()), interop.empty_like(array)):
    assert type(back) is type(array)
assert buffer.to_like(array).copy_to_host().tolist() == [0, 1, 2, 3]
broadcast = type(array)((1000, 4), (0, 4), array.dtype, gpu_data=array.gpu_data)
assert interop.wrap(broadcast).strides == (0, 4)
from numba_cuda_mlir.numba_cuda.typing.typeof import typeof
assert typeof(buffer) == typeof(array)
del back
interop.drain()
assert [(s.library, s.live) for s in interop.report().shares] == [("numba", 16)]
"""
BESIDE = """
from numba import cuda as classic
theirs = classic.device_array(8, "u1")
assert type(buffer.to_like(theirs)) is type(theirs) is not type(array)
assert type(buffer.to_like(array)) is type(array) and typeof(buffer) == typeof(array)
assert interop.report().shares[0].live == 24
"""


@pytest.mark.sim
@pytest.mark.parametrize("how", ["install", "run"])
@pytest.mark.parametrize("company", ["alone", "beside numba-cuda"])
def test_numba_cuda_mlir(tmp_path, how, company):
    if not all(map(importlib.util.find_spec, ("numba_cuda_mlir", "numba_cuda"))):
        pytest.skip("it needs both Numbas")
    hidden = "import sys; sys.modules.update(numba=None, numba_cuda=None)\n" * (company == "alone")
    first = "import interop; interop.install()\n" * (how == "install")
    last = "assert type(buffer.to_numba()) is type(array)" if hidden else BESIDE
    (tmp_path / "script.py").write_text(hidden + first + MLIR + last)
    result = process.python(*["-m", "interop", "run"] * (how == "run"), tmp_path / "script.py")
    assert not result.returncode, result.stderr


def test_an_adapters_allocator_and_cache():
    process.run("""
        import pytest, interop
        events = []
        mr = interop.LimitResource(interop.DeviceMemoryResource(), 1024)
        cache = [mr.allocate(1024)]
        def fail(): raise RuntimeError("it would not")
        interop.register_adapter("first", arrays=range, export=print, empty_cache=cache.clear,
            install=lambda: events.append("in"), uninstall=lambda: events.append("out"))
        interop.register_adapter("second", arrays=slice, export=print, install=fail)
        interop.register_adapter("third", arrays=complex, export=print)
        with pytest.raises(RuntimeError, match="it would not"):
            interop.install(mr, libraries=["first", "second"])
        assert events == ["in", "out"] and interop.default_resource() is not mr
        with pytest.raises(ValueError, match="third cannot replace its allocator"):
            interop.install(libraries=["third"])
        for _ in range(2):
            interop.install(mr, libraries=["first"])
        assert interop.empty(1024, "uint8") and not cache
        interop.uninstall()
        assert events == ["in", "out"] * 2
    """)


def test_track_reports_on_sigterm_and_with_no_memory(tmp_path):
    (tmp_path / "idle.py").write_text(
        "import subprocess, sys; subprocess.run([sys.executable, '-c', ''])"
    )
    result = process.python("-m", "interop", "run", "--track", "idle.py", cwd=tmp_path)
    assert result.stderr.count("peaked at 0 B") == 1 and "holds no memory" in result.stderr
    (tmp_path / "job.py").write_text(
        "import os, time, interop\n"
        "interop.empty(8192, 'u1')\n"
        "kept = interop.empty(1024, 'u1')\n"
        "os.kill(os.getpid(), 15); time.sleep(60)\n"
    )
    result = process.python("-m", "interop", "run", "--track", "job.py", cwd=tmp_path)
    peak, _, end = result.stderr.partition("At exit:")
    assert result.returncode == -signal.SIGTERM and "peaked at 8.0 KiB" in peak
    assert "job.py:2" in peak and "job.py:3" not in peak and "job.py:3" in end


def test_resources_that_exist_move_to_the_default_pool():
    process.run("""
        import interop
        from interop._util.cuda import call, driver
        from interop.resources import device
        def pool_of(buffer):
            attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE
            return int(call("cuPointerGetAttribute", attribute, buffer.handle))
        mr = interop.DeviceMemoryResource()
        before = mr.allocate("40MiB")
        from support import cuda
        cuda.prepare()
        default = int(device.draw_on_default_pool(0))
        assert int(device.draw_on_default_pool(0)) == default != pool_of(before)
        for each in (mr, interop.DeviceMemoryResource()):
            assert pool_of(each.allocate("40MiB")) == default
        before.fill(1), before.close(), mr.trim()
        assert not interop.report().shares and not interop.report().cached
    """)


def test_a_block_of_rmms_is_back_at_once_for_a_library_that_cannot_ask():
    process.run("""
        import interop
        from interop import _native
        from support import cuda
        class Default:
            def __cuda_stream__(self): return 0, 0
        cuda.prepare()
        mr = interop.TrackingResource(interop.DeviceMemoryResource())
        interop.install(mr, libraries=[])
        address = _native.allocate_for_rmm(0, 1 << 26, Default())
        with cuda.Latch(1):
            cuda.write(1, address, 1)
            assert mr.live_bytes == 1 << 26
            _native.deallocate_for_rmm(0, address, 1 << 26, Default())
            assert not mr.live_bytes and not interop.report().shares
    """)


@pytest.mark.sim
def test_running_out_waits_for_what_jax_frees_late():
    pytest.importorskip("jax")
    process.run("""
        import threading, interop
        from types import SimpleNamespace
        from jax._src import xla_bridge
        from support import cuda
        devices = [SimpleNamespace(local_hardware_id=0)]
        xla_bridge._init_backend = lambda _: SimpleNamespace(local_devices=lambda: devices)
        interop.install(libraries=["jax"])
        xla_bridge._init_backend("cuda")
        cuda.prepare()
        mr = interop.LimitResource(interop.DeviceMemoryResource(), "64MiB")
        work, theirs = cuda.RawStream(), [mr.allocate("40MiB")]
        def free_afterwards():
            with cuda.inside(cuda.primary()):
                cuda.sync(work)
            theirs.clear()
        cuda.Latch(work, patience=1)
        threading.Thread(target=free_afterwards).start()
        assert mr.allocate("40MiB") and not theirs
    """)
