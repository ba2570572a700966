"""interop.protect() changes nothing but the ordering. test_check.py has the races that it ends."""

import pytest
from support import process
from support.checking import PROGRAMS

pytestmark = pytest.mark.children


@pytest.mark.parametrize("part", range(4))
def test_results_copies_and_errors_are_the_libraries_own(part):
    result = process.python(PROGRAMS / "keywords.py", part, 4, PYTHONFAULTHANDLER="")
    assert not result.returncode, result.stderr
    *differences, total = result.stdout.splitlines()
    print(result.stdout, result.stderr[-6000:])
    assert not differences and int(total.split()[2]) > 200


@pytest.mark.parametrize("mode", [pytest.param("plain", marks=pytest.mark.control), "safe", "wrap"])
def test_programs_that_are_right_without_us_stay_right(mode):
    result = process.python(PROGRAMS / "unchanged.py", mode, CUDA_DEVICE_MAX_CONNECTIONS="32")
    assert not result.returncode, result.stdout + result.stderr
    assert "FAILED" not in result.stdout and result.stdout.count("passed") == 9, result.stdout


def test_peak_memory_beside_the_plain_hand_over():
    program = """
        from support import handovers
        import interop
        handovers.start("alone")
        plain = {pair: handovers.peak_blocks(*pair, ours=False) for pair in handovers.FOREIGN}
        interop.protect()
        for pair, blocks in plain.items():
            extra = handovers.peak_blocks(*pair, ours=False) - blocks
            print(pair, blocks, extra)
            assert extra <= (0 if pair == ("torch", "cupy") else 2), (pair, extra)
    """
    print(process.run(program, quiet=False, CUDA_DEVICE_MAX_CONNECTIONS="32"))


def test_the_libraries_keep_their_features():
    program = """
        import copy, gc, pickle, warnings, weakref
        import cupy, jax, jax.numpy as jnp, torch
        from numba import cuda as numba
        import interop
        from interop import _native
        from support import cuda
        warnings.simplefilter("error", RuntimeWarning)
        interop.protect()
        interop.protect()
        torch.backends.cudnn.benchmark = True
        torch.nn.Conv2d(3, 4, 3).cuda()(torch.ones(1, 3, 8, 8, device="cuda"))
        assert torch.cuda.get_allocator_backend() == "native" and torch.cuda.memory_stats()

        # An array that was read is still an ordinary one, and ends when it is dropped.
        for make in (lambda: torch.ones(4, device="cuda"), lambda: cupy.ones(4),
                     lambda: jnp.ones(4), lambda: numba.to_device(cupy.ones(4).get())):
            array = make()
            assert numba.as_cuda_array(array).shape == (4,) and cupy.asarray(array).sum() == 4
            if not hasattr(array, "copy_to_host"):
                assert pickle.loads(pickle.dumps(copy.deepcopy(array))).sum() == 4
            alive = weakref.ref(array)
            del array
            assert alive() is None
        x = jnp.ones(4)
        assert cupy.asarray(x).sum() == 4
        assert jax.jit(lambda x: x + 1, donate_argnums=0)(x).sum() == 8 and x.is_deleted()
        del x
        assert jax.jit(lambda: jnp.asarray(cupy.ones(4, "f4")).sum())() == 4

        # A hand-over inside a capture, and record_stream on a tensor from a Buffer.
        t, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
        cupy.asarray(t).__iadd__(0)
        with cuda.torch_capture(graph), cupy.cuda.Stream.from_external(torch.cuda.current_stream()):
            cupy.from_dlpack(t).__iadd__(1)
            doubled = t * 2
            cupy.asarray(doubled).__iadd__(1)
        graph.replay()
        assert doubled.tolist() == [5] * 4
        del t, graph, doubled

        cuda.prepare()
        side = cuda.independent(torch.cuda.Stream, 1)
        t = interop.zeros(cuda.SIZE, "uint8").to_torch()
        cuda.sync()
        with cuda.Latch(side):
            t.record_stream(side)
            seen = cuda.read(side, t.data_ptr())
            del t
            interop.empty(cuda.SIZE, "uint8").fill(7)
            cuda.sync(1)
        cuda.sync()
        assert not seen.any()
        jax.clear_caches(), gc.collect(), jax.live_arrays(), interop.drain()
        assert _native.unreturned() < 1024
    """
    process.run(program, quiet=False)


@pytest.mark.parametrize("install", [False, True])
def test_hand_overs_with_every_private_name_gone_that_has_a_slower_way(install):
    program = f"""
        from support import gone
        import cupy, jax, torch
        gone.spared += ["capture", "DisableTorch", "_dynamo", "jax", "driver:$", "DeviceNDArray",
                        "devicearray", "gpus", "device_array", "from_dtype", "_SizeNotSet",
                        "_cdata", "_memory_manager", "_PendingDeallocs"]
        import interop
        from numba import cuda as numba
        from support import cuda
        if {install}:
            interop.install()
        cuda.prepare()
        makers = [lambda: torch.ones(cuda.SIZE, dtype=torch.uint8, device="cuda"),
                  lambda: cupy.ones(cuda.SIZE, "u1"),
                  lambda: numba.to_device(cupy.ones(cuda.SIZE, "u1").get())]
        side = cuda.independent(lambda: cupy.cuda.Stream(non_blocking=True), 1)
        for make in makers[:2] + makers[2:] * {install}:  # Numba's own free waits for the GPU
            # Loading a kernel, or growing a pool, would wait for the latch.
            [interop.wrap(each()).fill(7) for each in makers * 2], cuda.sync(), interop.drain()
            array = interop.wrap(make()).to_cupy(stream=side)
            cuda.sync()
            with cuda.Latch(side):
                seen = cuda.read(side, array.data.ptr)
                del array
                interop.wrap(makers[0]()).fill(7), interop.wrap(makers[1]()).fill(7)
                cuda.sync(1)
            cuda.sync()
            assert seen.tolist() == [1] * cuda.SIZE
        assert interop.wrap(makers[2]()[::2]).to_torch().sum() == cuda.SIZE // 2
        assert interop.wrap(cupy.arange(4)[::-1]).to_cupy().tolist() == [3, 2, 1, 0]
    """
    process.run(program, quiet=False, CUDA_DEVICE_MAX_CONNECTIONS="32")
