"""bridge() on the CPU."""

import pickle

import numpy
import pytest
from support import process
from support.bridges import ROWS, jax, native_wave, torch, torch_wave, wave
from support.mappings import TensorDict

import interop


@pytest.mark.parametrize("function", [wave, torch_wave], ids=["jax", "torch"])
@pytest.mark.parametrize("make", [numpy.array, torch.tensor, jax.numpy.array, interop.wrap])
def test_the_result_is_of_the_callers_kind(function, make):
    x = make(ROWS)
    result = function(x, w=x)
    assert type(result) is type(x)
    expected = native_wave(torch.tensor(ROWS), torch.tensor(ROWS))
    numpy.testing.assert_allclose(numpy.asarray(result), expected, 1e-5)


@pytest.mark.parametrize(
    ("function", "make"), [(wave, torch.tensor), (torch_wave, jax.numpy.array)]
)
@pytest.mark.parametrize("other", [numpy.array, torch.tensor, jax.numpy.array, interop.wrap])
def test_other_arrays_may_come_along(function, make, other):
    result = function(other(ROWS), make(ROWS))
    assert type(result) is type(make(ROWS))
    numpy.testing.assert_allclose(result, numpy.tanh(ROWS**2) * numpy.sin(ROWS), 1e-5)


def test_it_can_be_pickled_and_compiled_by_itself():
    x = torch.tensor(-ROWS)
    bridged = pickle.loads(stored := pickle.dumps(interop.bridge(abs, "jax")))
    assert b"interop._" not in stored
    result = torch.compile(bridged, backend="aot_eager", fullgraph=True)(x)
    torch.testing.assert_close(result, -x)


@pytest.mark.parametrize("name", ["JAX in torch", "torch in JAX"])
def test_a_step_that_is_half_in_each(name):
    from support import halves

    steps = halves.steps("cpu", 8, 16)
    torch.testing.assert_close(
        [*interop.convert(steps[name](), "torch")], [*steps["all in torch"]()]
    )


def test_bad_arguments():
    with pytest.raises(TypeError, match="takes a function first, not a str"):
        interop.bridge("jax", abs)
    with pytest.raises(ValueError, match="example is for a torch function"):
        interop.bridge(abs, "jax", example=(ROWS,))
    with pytest.raises(TypeError, match="example must be a tuple"):
        interop.bridge(abs, "torch", example=ROWS)
    for library in ("cupy", numpy):
        with pytest.raises(ValueError, match="must be 'jax' or 'torch'"):
            interop.bridge(abs, library)


@pytest.mark.children
def test_the_gradient_through_shard_map():
    code = """
import jax, interop, numpy
jax.config.update("jax_num_cpu_devices", 2)
square = interop.bridge(lambda x: x * x + 0 * x.clone().uniform_(), "torch")
mesh, split = jax.sharding.Mesh(jax.devices("cpu"), "i"), jax.sharding.PartitionSpec("i")
both = jax.shard_map(lambda x, w: square(x) * w, mesh=mesh, in_specs=split, out_specs=split)
print(jax.grad(lambda x, w: both(x, w).sum())(jax.numpy.ones(4), 10 ** jax.numpy.arange(4.0)))
"""
    result = process.python("-c", code)
    assert result.stdout.split() == ["[", "2.", "20.", "200.", "2000.]"], result.stderr


@pytest.mark.children
def test_a_compiled_model_is_not_taken_from_the_cache_of_another_function(tmp_path):
    code = f"""
import os, sys
os.environ["TORCHINDUCTOR_CACHE_DIR"] = {str(tmp_path)!r}
import jax, torch, interop
function = interop.bridge(lambda x: x ** int(sys.argv[1]), "jax")
x = torch.full((2,), 2.0, requires_grad=True)
torch.compile(lambda x: function(x), fullgraph=True)(x).backward(torch.ones(2))
print(x.grad[0].item())
"""
    for power, expected in [("2", "4.0\n"), ("3", "12.0\n")]:
        result = process.python("-c", code, power)
        assert result.stdout == expected, result.stderr


def test_a_tensor_dict_arrives_as_a_dict():
    batch = TensorDict({"x": (x := torch.ones(2, requires_grad=True))}, 2, None)
    interop.bridge(lambda batch: (type(batch) is dict) * batch["x"].sum(), "jax")(batch).backward()
    assert x.grad.tolist() == [1, 1]


def test_a_tensor_in_any_object_gets_its_gradient():
    class Batch:
        weight = 1

    batch = Batch()
    batch.x, batch.weight = torch.ones(2, requires_grad=True), 3
    interop.bridge(lambda batch: batch.x.sum() * batch.weight, "jax")(batch).backward()
    assert batch.x.grad.tolist() == [3, 3]


@pytest.mark.children
def test_sharded_arrays_are_refused_by_name():
    code = """
import jax, interop, pytest
from support.ops import scale
jax.config.update("jax_num_cpu_devices", 2)
mesh = jax.sharding.Mesh(jax.devices("cpu"), "i")
x = jax.device_put(jax.numpy.ones(4), jax.NamedSharding(mesh, jax.sharding.PartitionSpec("i")))
for function in (interop.bridge(lambda x: x * x, "torch"), scale):
    for call in (function, jax.jit(function), jax.grad(lambda x: function(x).sum())):
        with pytest.raises(NotImplementedError, match="sharded over 2 devices.*shard_map"):
            call(x)
"""
    process.run(code, quiet=False)


def test_an_error_names_the_argument_that_failed():
    with pytest.raises(ValueError, match=r"arguments\[0\]\[1\]: its value"):
        wave(jax.numpy.ones(1), numpy.array([2**40]))
