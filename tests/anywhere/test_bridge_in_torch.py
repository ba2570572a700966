"""A JAX function inside torch, beside the same one written in torch."""

import collections
import functools
import types
import weakref

import numpy
import pytest
from support.bridges import (
    Point,
    Scaled,
    both_ways,
    enable_x64,
    jax,
    jitted_wave,
    native_wave,
    nested,
    torch,
    wave,
    wave_in_jax,
)

import interop

jnp, close = jax.numpy, torch.testing.assert_close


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


@pytest.mark.parametrize("wave", [wave, jitted_wave], ids=["as it is", "jitted"])
@pytest.mark.parametrize("name", torch_transforms())
def test_a_jax_function_under_torchs_transforms(name, wave, device):
    x, transform = torch.rand(2, 3, device=device), torch_transforms()[name]
    ours = transform(lambda x: wave(x, x * 2) + x, x)
    close(ours, transform(lambda x: native_wave(x, x * 2) + x, x))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@both_ways
def test_torchs_gradient_checks(dtype, jit, device):
    inputs = leaf(device, 2, 3, dtype=dtype), leaf(device, 3, dtype=dtype)
    several = interop.bridge(jit(lambda x, w: (x * w.conj(), abs(x).sum(), abs(w).argmax())), jax)
    for function in (interop.bridge(jit(wave_in_jax), jax), several):
        assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
        assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def test_the_backward_pass_keeps_the_x64_mode_of_the_forward_one(device):
    x = leaf(device, 3, dtype=torch.float64)
    with enable_x64():
        result = wave(x, x)
    found, expected = (torch.autograd.grad(y.sum(), x) for y in (result, native_wave(x, x)))
    close(found, expected, rtol=1e-12, atol=0)


@both_ways
def test_a_64_bit_value_crosses_unchanged_or_raises(jit, device):
    same = interop.bridge(jit(lambda x: x + 0), "jax")
    fine = torch.tensor([1 + 1e-12], dtype=torch.float64, device=device)
    assert same(fine).equal(fine) and same(torch.tensor([7], device=device)).tolist() == [7]
    with pytest.raises(ValueError, match="its value 4294967297 does not fit"):
        same(torch.tensor([2**32 + 1], device=device))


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


@both_ways
def test_a_result_that_is_not_used_gives_no_nan(jit, device):
    x = torch.zeros(2, device=device, requires_grad=True)
    interop.bridge(jit(lambda x: (x * 2, jnp.sqrt(x))), "jax")(x)[0].sum().backward()
    assert x.grad.tolist() == [2, 2]


@both_ways
def test_each_result_has_its_own_memory(jit, device):
    def same(x):
        return x, (y := x + 1), y

    x = torch.zeros(64, device=device)
    results = interop.bridge(jit(same), "jax")(x)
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


@both_ways
def test_the_forward_pass_runs_once_and_its_residuals_go_with_the_backward_one(jit, device):
    runs = []

    def counted(x):
        jax.debug.callback(lambda: runs.append(1))
        return jnp.exp(x) * jnp.sin(x)

    result = interop.bridge(jit(counted), "jax")(leaf(device, 3))
    residual = result.grad_fn.saved_tensors[-1].untyped_storage().residuals
    residual = weakref.ref(residual if callable(residual) else residual[-1])
    result.sum().backward()
    if jit is jax.jit:  # otherwise it would wait for another test's program, and raise its error
        jax.effects_barrier()
    assert runs == [1] and residual() is None


def test_an_input_that_changed_before_the_backward_pass_is_noticed(device):
    x = leaf(device, 3) * 1
    result = wave(x, x)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_jitted_function_is_traced_when_jax_would_trace_it(device):
    seen, state = [], {"gain": 1}

    @functools.partial(jax.jit, static_argnames="power", donate_argnums=0)
    def scale(x, by, power):
        seen.append((power, jax.config.jax_default_matmul_precision))
        return (x * by * state["gain"]) ** power

    bridged, x = interop.bridge(scale, "jax"), torch.ones((), device=device, requires_grad=True)
    assert [bridged(x, by, 2).item() for by in (2.0, 3.0, 0.5)] == [4, 9, 0.25]
    assert torch.autograd.grad(bridged(x, 2.0, power=3), x)[0] == 24
    with jax.default_matmul_precision("highest"):
        bridged(x, 2.0, 2)
    assert [*dict.fromkeys(seen)] == [(2, None), (3, None), (2, "highest")] and len(seen) < 7
    state["gain"] = 5
    scale.clear_cache()
    assert bridged(x, 2.0, 2).item() == 100 and x.item() == 1


@pytest.mark.parametrize("name", ["call", "backward twice", "checkpoint", "jacrev", "compiled"])
def test_each_call_sees_the_closure_as_it_is(name, device):
    weights = {"w": 2.0}
    bridged = interop.bridge(lambda x: x * jnp.float32(weights["w"]), "jax")
    x, transform = torch.ones(3, device=device), torch_transforms()[name]
    if name == "compiled":
        bridged = torch.compile(bridged, backend="aot_eager", fullgraph=True)
        transform = torch_transforms()["backward twice"]
    for weights["w"] in (2.0, 3.0):
        close(transform(bridged, x), transform(lambda x: x * weights["w"], x))


def test_python_may_branch_on_values_and_keep_an_argument(device):
    kept, x = [], torch.ones(2, device=device, requires_grad=True)
    result = interop.bridge(lambda x: kept.append(x) or (x * 2 if x[0] > 0 else x), "jax")
    assert torch.autograd.grad(result(x).sum(), x)[0].tolist() == [2, 2]
    result(y := torch.ones(64, device=device)), y.fill_(9)
    assert kept[-1].max() == 1


@pytest.mark.parametrize("create_graph", [False, True])
def test_the_gradient_is_of_the_weights_that_the_forward_pass_used(create_graph, device):
    weights, x = {"w": jnp.float32(2)}, torch.ones(3, device=device, requires_grad=True)
    total = interop.bridge(lambda x: x * weights["w"], "jax")(x).sum()
    weights["w"] += 0.001
    if create_graph:  # which repeats the pass
        with pytest.raises(RuntimeError, match="gave other results when its backward pass"):
            torch.autograd.grad(total, x, create_graph=True)
    else:
        assert torch.autograd.grad(total, x)[0].tolist() == [2, 2, 2]


@both_ways
def test_a_numpy_argument_may_be_refilled(jit, device):
    room = numpy.empty(80, "float32")
    factor = room[-room.ctypes.data % 64 // 4 :][:64]  # JAX could share this
    factor[:], x = 2, leaf(device, 64)
    total = interop.bridge(jit(lambda x, factor: x * factor), "jax")(x, factor).sum()
    factor[:] = 9
    assert torch.autograd.grad(total, x)[0].unique().tolist() == [2]


def test_a_change_to_a_container_reaches_the_caller(device):
    def step(batch, cache, log):
        cache.total, cache.steps = cache.total + batch.pop("x"), cache.steps + 1
        log.append(cache.total * cache.gain)

    x, other, log = leaf(device, 2), leaf(device, 1), []
    batch, cache = {"x": x, "other": other}, types.SimpleNamespace(total=x, steps=0, gain=3)
    interop.bridge(step, "jax")(batch, cache, log)
    assert list(batch) == ["other"] and batch["other"] is other and cache.steps == 1
    close([cache.total, *log], [2 * x, 6 * x])
    assert torch.autograd.grad(log[0].sum(), x)[0].tolist() == [6, 6]
    with pytest.raises(TypeError, match="changed a deque among its arguments"):
        interop.bridge(lambda queue: queue.append(1), "jax")(collections.deque([x]))


def test_what_a_jax_function_cannot_do_in_torch(device):
    class Model(torch.nn.Module):
        def forward(self, x):
            return wave(x, x)

    x = torch.rand(3, device=device)
    with pytest.raises(NotImplementedError, match="no forward mode"):
        torch.func.jvp(Model(), (x,), (x,))
    with pytest.raises(NotImplementedError, match=r"Use torch\.func\.jacrev"):
        torch.autograd.functional.jacobian(Model(), x, vectorize=True)
    # torch 2.16 has no jit.trace.
    for store in filter(None, [torch.export.export, getattr(torch.jit, "trace", None)]):
        with pytest.raises(NotImplementedError, match="cannot store"):
            store(Model(), (x,))
