"""bridge() on a GPU, where each library has its own streams."""

import numpy
import pytest
from support import cuda, process
from support.bridges import ROWS, both_ways, jitted_wave, torch_wave, wave
from support.cuda import Latch
from support.libraries import cupy, jax, torch
from support.ops import like

import interop

double = jax.jit(lambda x: x * 2)


class Unordered:
    def __init__(self, tensor):
        self.tensor, self.__dlpack_device__ = tensor, tensor.__dlpack_device__

    def __dlpack__(self, **_):
        return self.tensor.__dlpack__(stream=-1)


def without_waiting(x):
    return torch.from_dlpack(double(jax.dlpack.from_dlpack(Unordered(x))).block_until_ready())


@pytest.mark.parametrize("is_ours", [True, pytest.param(False, marks=pytest.mark.control)])
def test_jax_reads_between_two_writes_on_a_held_stream(is_ours):
    function = interop.bridge(double, "jax") if is_ours else without_waiting
    with torch.cuda.stream(side := torch.cuda.Stream()):
        x = torch.zeros(1 << 16, device="cuda")
        function(x.fill_(0)), cuda.sync()
        with Latch(side):
            result = function(x.fill_(1))
            x.fill_(9)
        assert result.unique().tolist() == [2 if is_ours else 0]


@pytest.mark.parametrize("wave", [wave, jitted_wave], ids=["as it is", "jitted"])
def test_a_whole_step_is_queued_behind_a_held_stream(wave):
    def step():
        return torch.autograd.grad(wave(y := x * 2, y).sum(), x)[0]

    x = torch.rand(1 << 16, device="cuda", requires_grad=True)
    expected = [step() for _ in range(3)][-1]
    cuda.sync()
    with Latch(1):
        found = step()
    assert found.equal(expected)


@both_ways
@pytest.mark.parametrize("is_on_default", [True, False])
@pytest.mark.parametrize("is_ours", [True, pytest.param(False, marks=pytest.mark.control)])
def test_a_torch_function_waits_for_the_tensors_that_it_closes_over(is_ours, is_on_default, jit):
    weight, x = torch.zeros(8, device="cuda"), jax.numpy.ones(8)
    by_hand = interop.op(out=like)(
        lambda _, out, x: torch.mul(x.to_torch(), weight, out=out.to_torch())
    )
    function = jit(interop.bridge(lambda x: x * weight, "torch") if is_ours else by_hand)
    with torch.cuda.stream(side := None if is_on_default else torch.cuda.Stream()):
        cuda.sync(), weight.fill_(0), function(x).tolist(), cuda.sync()
        with Latch(side or 1):
            weight.fill_(3)
            result = function(x)
            if not is_ours:
                result.block_until_ready()
    assert result.tolist() == [3 if is_ours else 0] * 8


@both_ways
def test_a_call_stays_where_its_callers_arrays_are(jit):
    product = jit(interop.bridge(lambda a, b: a * b, "torch"))
    assert product(ROWS, jax.device_put(ROWS, jax.devices()[0])).device.platform == "gpu"
    on_gpu = interop.bridge(lambda a, b: a * b, "torch")(ROWS, torch.tensor(ROWS).cuda())
    assert on_gpu.tolist() == (ROWS * ROWS).tolist()
    doubled = interop.bridge(jit(lambda x: x * 2), "jax")(torch.ones(64).pin_memory())
    assert doubled.is_cpu and doubled.unique().tolist() == [2]


@pytest.mark.parametrize("function", [wave, torch_wave], ids=["jax", "torch"])
def test_a_cupy_caller(function):
    result = function(cupy.array(ROWS), cupy.array(ROWS))
    numpy.testing.assert_allclose(result.get(), numpy.tanh(ROWS**2) * numpy.sin(ROWS), 1e-5)


def test_a_capture_is_refused():
    x = torch.ones(4, device="cuda")
    wave(x, x), cuda.sync()
    with cuda.torch_capture(torch.cuda.CUDAGraph()):
        x + 1
        with pytest.raises(RuntimeError, match="inside a CUDA graph's capture"):
            wave(x, x)


@pytest.mark.children
@pytest.mark.parametrize("name", ["JAX in torch", "torch in JAX"])
def test_the_checker_finds_nothing_in_a_training_step(name):
    program = f"""
        import interop, jax, torch
        from support import halves
        steps = halves.steps("cuda", 512, 256)
        with interop.check() as result:
            found = [steps[{name!r}]() for _ in range(4)]
            jax.block_until_ready(found), torch.cuda.synchronize()
        assert "no GPU work" not in str(result)
        expected = [*steps["all in torch"]()]
        for each in found:
            torch.testing.assert_close([*interop.convert(each, "torch")], expected)
    """
    process.run(program, quiet=False)


def test_an_input_may_be_torchs_memory_and_then_jaxs():
    def step(x, *passed_on):
        for _ in range(8):
            x = jax.numpy.tanh(x @ x)
        return x, *passed_on

    bridged = interop.bridge(jax.jit(step), "jax")
    own = [torch.ones(64, 64, device="cuda") * each for each in range(3)]
    given = own
    for turn in range(6):
        given = bridged(*(given if turn % 2 else own))
        assert given[2].equal(own[2])
