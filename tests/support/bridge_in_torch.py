"""A JAX function inside torch, beside the same one written in torch. Needs a `device` fixture."""

import collections
import dataclasses
import weakref

import numpy
import pytest

import interop

torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
from interop.adapters.jax.dtypes import enable_x64  # noqa: E402

jnp, close = jax.numpy, torch.testing.assert_close
wave = interop.bridge(lambda x, w: jnp.tanh(x * w) * jnp.sin(x), "jax")


def native_wave(x, w):
    return torch.tanh(x * w) * torch.sin(x)


def leaf(device, *shape, dtype=torch.float32):
    return torch.rand(shape, dtype=dtype, device=device, requires_grad=True)


def torch_transforms():
    from torch import func
    from torch.utils.checkpoint import checkpoint

    def backward(f, x, times=1):
        total = f(x := x.clone().requires_grad_()).sum()
        for left in reversed(range(times)):
            total.backward(retain_graph=bool(left))
        return x.grad

    def offloaded(f, x):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
            return backward(f, x)

    def compiled(f, **options):
        torch.compiler.reset()
        return torch.compile(f, backend="aot_eager", fullgraph=True, **options)

    return {
        "call": lambda f, x: f(x),
        "strided": lambda f, x: backward(lambda y: f(y.T[::2]), x),
        "broadcast": lambda f, x: backward(lambda y: f(y[0].expand(4, 3)), x),
        "empty": lambda f, x: backward(f, x[:0]),
        "backward twice": lambda f, x: backward(f, x, 2),
        "changed result": lambda f, x: backward(lambda y: f(y).mul_(3), x),
        "hooks": offloaded,
        "checkpoint": lambda f, x: backward(lambda y: checkpoint(f, y, use_reentrant=False), x),
        "old checkpoint": lambda f, x: backward(lambda y: checkpoint(f, y, use_reentrant=True), x),
        "inference": torch.inference_mode()(lambda f, x: f(x)),
        "vmap": lambda f, x: torch.vmap(f, 1)(x),
        "backward of vmap": lambda f, x: backward(torch.vmap(f), x),
        "jacrev": lambda f, x: func.jacrev(f)(x),
        "each row": lambda f, x: torch.vmap(func.grad(lambda y: f(y).sum()))(x),
        "hessian": lambda f, x: func.jacrev(func.jacrev(lambda y: f(y).sum()))(x),
        "jacobian": lambda f, x: torch.autograd.functional.jacobian(f, x),
        "compiled": lambda f, x: backward(compiled(f), x),
        "compiled, dynamic": lambda f, x: [
            backward(g, y) for g in [compiled(f, dynamic=True)] for y in (x, x.repeat(2, 1))
        ],
        "compiled vmap": lambda f, x: backward(compiled(torch.vmap(f)), x),
    }


@pytest.mark.parametrize("name", torch_transforms())
def test_a_jax_function_under_torchs_transforms(name, device):
    x, transform = torch.rand(2, 3, device=device), torch_transforms()[name]
    ours = transform(lambda x: wave(x, x * 2) + x, x)
    close(ours, transform(lambda x: native_wave(x, x * 2) + x, x))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_torchs_gradient_checks(dtype, device):
    inputs = leaf(device, 2, 3, dtype=dtype), leaf(device, 3, dtype=dtype)
    several = interop.bridge(lambda x, w: (x * w.conj(), abs(x).sum(), abs(w).argmax()), jax)
    with enable_x64():
        for function in (wave, several):
            assert torch.autograd.gradcheck(function, inputs)
            assert torch.autograd.gradgradcheck(function, inputs)


def test_the_backward_pass_keeps_the_x64_mode_of_the_forward_one(device):
    x = leaf(device, 3, dtype=torch.float64)
    with enable_x64():
        result = wave(x, x)
    found, expected = (torch.autograd.grad(y.sum(), x) for y in (result, native_wave(x, x)))
    close(found, expected, rtol=1e-12, atol=0)
    assert wave(x, x).dtype == torch.float32


Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True)
class Scaled:
    value: object
    by: int


def nested(data, *, label):
    point, scaled = data["z"]
    assert list(data) == ["z", "a"] and data["a"] is None
    return {"z": Point(point.y * scaled.by, [point.x * scaled.value]), "a": (label, None)}


def test_nested_tensors(device):
    x, y, z = (leaf(device, 2) for _ in range(3))
    data = {"z": [Point(x, y), Scaled(z, 3)], "a": None}
    result, expected = interop.bridge(nested, "jax")(data, label="n"), nested(data, label="n")
    assert list(result) == ["z", "a"] and result["a"] == ("n", None) and type(result["z"]) is Point
    close(result["z"], expected["z"])
    close(
        *(
            torch.autograd.grad((r["z"].x + r["z"].y[0]).sum(), [x, y, z])
            for r in (result, expected)
        )
    )


def test_a_compiled_model_with_nested_parameters(device):
    def simulate(parameters, x, *, steps, dt):
        def step(x, _):
            return x + dt * jnp.sin(x * parameters["w"]), None

        return {"end": jax.lax.scan(step, x, length=steps)[0], "start": [x]}

    def native(parameters, x, *, steps, dt):
        start = x
        for _ in range(steps):
            x = x + dt * torch.sin(x * parameters["w"])
        return {"end": x, "start": [start]}

    def model(function, x, steps, dt):
        result = function({"w": w}, x.cos(), steps=steps, dt=dt)
        return (result["end"] * result["start"][0]).sum()

    x, w, bridged = leaf(device, 4), leaf(device, 4), interop.bridge(simulate, "jax")
    # Before 2.11, a dict among the results breaks the graph.
    compiled = torch.compile(model, fullgraph=torch.__version__ >= "2.11")
    for options in [(2, 0.5), (3, 0.25), (4, 0.125)]:
        totals = compiled(bridged, x, *options), model(native, x, *options)
        close(*([total, *torch.autograd.grad(total, [x, w])] for total in totals))


def test_a_compiled_training_step_whose_graph_breaks(device):
    """The compiler takes neither a dataclass nor `backward`, and must not read JAX's code."""
    graphs, x = [], leaf(device, 3)
    bridged = interop.bridge(lambda scaled: jnp.sin(scaled.value) * scaled.by, "jax")

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def step(x):
        bridged(Scaled(x * 2, 3)).sum().backward()

    step(x)
    close(x.grad, 6 * torch.cos(2 * x))
    assert len(graphs) == 2


def test_a_result_that_is_not_used_gives_no_nan(device):
    x = torch.zeros(2, device=device, requires_grad=True)
    interop.bridge(lambda x: (x * 2, jnp.sqrt(x)), "jax")(x)[0].sum().backward()
    assert x.grad.tolist() == [2, 2]


def test_each_result_has_its_own_memory(device):
    def same(x):
        return x, (y := x + 1), y

    x = torch.zeros(64, device=device)
    results = interop.bridge(same, "jax")(x)
    assert len({each.data_ptr() for each in (x, *results)}) == 4


def test_jaxs_own_rules_and_random_keys(device):
    @jax.custom_vjp
    def clipped(x):
        return x

    clipped.defvjp(lambda x: (x, None), lambda _, upstream: (upstream.clip(max=0.5),))

    @jax.checkpoint
    def noisy(x, key):
        return clipped(x) * (1 + jax.random.uniform(key, x.shape))

    x, key = leaf(device, 3), jax.random.key(1)
    seeded = interop.bridge(lambda x, seed: noisy(x, jax.random.key(seed)), "jax")
    results = [interop.bridge(noisy, "jax")(x, key), seeded(x, torch.tensor(1))]
    results.append(torch.compile(seeded, backend="aot_eager")(x, torch.tensor(1, device=device)))
    for result in results:
        close(result.tolist(), noisy(numpy.float32(x.tolist()), key).tolist())
        assert torch.autograd.grad(result.sum(), x)[0].tolist() == [0.5] * 3


def test_the_forward_pass_runs_once_and_its_residuals_go_with_the_backward_one(device):
    runs = []

    def counted(x):
        jax.debug.callback(lambda: runs.append(1))
        return jnp.exp(x) * jnp.sin(x)

    result = interop.bridge(counted, "jax")(leaf(device, 3))
    residual = weakref.ref(result.grad_fn.saved_tensors[-1].residuals[-1])
    result.sum().backward()
    jax.effects_barrier()
    assert runs == [1] and residual() is None


def test_an_input_that_changed_before_the_backward_pass_is_noticed(device):
    x = leaf(device, 3) * 1
    result = wave(x, x)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_function_is_traced_once_for_each_constant(device):
    seen = []
    scale = interop.bridge(lambda x, by: seen.append(by) or 1 / (x * by), "jax")
    x = torch.ones((), device=device)
    results = [scale(x, by).item() for by in (2, 2.0, 0.0, -0.0, 2)]
    assert results == [0.5, 0.5, float("inf"), float("-inf"), 0.5] and len(seen) == 4


def test_what_a_jax_function_cannot_do_in_torch(device):
    class Model(torch.nn.Module):
        def forward(self, x):
            return wave(x, x)

    x = torch.rand(3, device=device)
    with pytest.raises(TypeError, match="has a set, which is no array"):
        wave(x, {1})
    with pytest.raises(NotImplementedError, match="no forward mode"):
        torch.func.jvp(Model(), (x,), (x,))
    with pytest.raises(NotImplementedError, match=r"Use torch\.func\.jacrev"):
        torch.autograd.functional.jacobian(Model(), x, vectorize=True)
    # torch 2.16 has no jit.trace.
    for store in filter(None, [torch.export.export, getattr(torch.jit, "trace", None)]):
        with pytest.raises(NotImplementedError, match="cannot store"):
            store(Model(), (x,))
