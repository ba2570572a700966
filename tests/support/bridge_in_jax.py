"""A torch function inside JAX, beside the same one written in JAX. Needs a `device` fixture."""

import copy

import numpy
import pytest

import interop
from support.bridge_in_torch import Point, Scaled, enable_x64, jax, native_wave, nested, torch

jnp, assert_allclose = jax.numpy, numpy.testing.assert_allclose
ROWS = numpy.float32([[0.1, 0.2, 0.3], [0.4, 0.5, 0.6]])
torch_wave = interop.bridge(native_wave, "torch")


@pytest.fixture
def rows(device):
    with jax.default_device(jax.devices(device)[0]):
        yield jnp.asarray(ROWS)


def jax_transforms():
    def total(f):
        return lambda x: f(x).sum()

    def scanned(f):
        return lambda x: jax.lax.scan(lambda carry, row: (carry + f(row), None), x[0], x)[0]

    def pulled_twice(f, x):
        pull_back = jax.vjp(f, x)[1]
        return pull_back(x)[0] + pull_back(x * x)[0]

    return {
        "call": lambda f, x: f(x),
        "jit of grad": lambda f, x: jax.jit(jax.grad(total(f)))(x),
        "grad of jit": lambda f, x: jax.grad(total(jax.jit(f)))(x),
        "empty": lambda f, x: jax.grad(total(f))(x[:0]),
        "vjp twice": pulled_twice,
        "jvp": lambda f, x: jax.jvp(f, (x,), (x + 1,))[1],
        "vmap": lambda f, x: jax.vmap(f, 1)(x),
        "grad of vmap": lambda f, x: jax.grad(total(jax.vmap(f)))(x),
        "each row": lambda f, x: jax.vmap(jax.grad(total(f)))(x),
        "jacrev": lambda f, x: jax.jacrev(f)(x),
        "hessian": lambda f, x: jax.hessian(total(f))(x),
        "checkpoint": lambda f, x: jax.grad(total(jax.checkpoint(f)))(x),
        "scan": lambda f, x: jax.grad(total(scanned(f)))(x),
        "cond": lambda f, x: jax.grad(lambda y: jax.lax.cond(y[0, 0] > 0, f, abs, y).sum())(x),
    }


@pytest.mark.parametrize("name", jax_transforms())
def test_a_torch_function_under_jaxs_transforms(name, rows):
    transform = jax_transforms()[name]
    expected = transform(lambda x: jnp.tanh(x * (x * 2)) * jnp.sin(x) + x, rows)
    assert_allclose(transform(lambda x: torch_wave(x, x * 2) + x, rows), expected, 1e-5, 1e-6)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_jaxs_gradient_checks(dtype, rows):
    from jax.test_util import check_grads

    several = interop.bridge(lambda x, w: (x * w.conj(), abs(x).sum()), torch)
    with enable_x64():
        x = rows.astype(dtype) * (1 + 0.5j if dtype == "complex128" else 1)
        for function in (torch_wave, several):
            check_grads(lambda *given, f=function: f(*map(jnp.asarray, given)), (x, x[0]), order=2)


def test_nested_jax_arrays(rows):
    def total(function, x, y, z):
        result = function({"z": [Point(x, y), Scaled(z, 3)], "a": None}, label="n")
        assert list(result) == ["z", "a"] and result["a"] == ("n", None)
        return (result["z"].x + result["z"].y[0]).sum()

    both = jax.value_and_grad(total, (1, 2, 3))
    results = [both(f, rows, rows * 2, rows * 3) for f in (interop.bridge(nested, "torch"), nested)]
    jax.tree.map(assert_allclose, *results)


def network(device):
    nn = torch.nn
    layers = (
        nn.ReLU(inplace=True),
        nn.Linear(3, 8),
        nn.BatchNorm1d(8),
        nn.Dropout(),
        nn.Linear(8, 4),
    )
    return nn.Sequential(*layers).to(device)


@pytest.mark.parametrize("has_buffers_as_arguments", [False, True])
@pytest.mark.parametrize("modes", [[True], [False, True], [True, False]], ids=str)
def test_a_module_trains_as_it_does_in_torch(has_buffers_as_arguments, modes, device, rows):
    """The step is compiled in the first mode. Both the gradients and the module's state agree."""
    model = network(device)
    control, labels, x = copy.deepcopy(model), [1, 3], rows - 0.25

    def loss(parameters, buffers, x, labels):
        logits = torch.func.functional_call(model, (parameters, buffers), x)
        return torch.nn.functional.cross_entropy(logits, labels)

    parameters = interop.convert(dict(model.named_parameters()), rows, copy=True)
    buffers = dict(model.named_buffers()) if has_buffers_as_arguments else {}
    buffers = interop.convert(buffers, rows, copy=True)
    before = jax.tree.map(numpy.array, (buffers, x))
    step = jax.jit(jax.value_and_grad(interop.bridge(loss, "torch")))
    for mode in modes:
        model.train(mode), control.train(mode), control.zero_grad()
        if has_buffers_as_arguments:
            control[2].reset_running_stats()
        torch.manual_seed(0)
        value, gradients = jax.block_until_ready(step(parameters, buffers, x, jnp.array(labels)))
        next_draw = torch.rand(2, device=device)
        torch.manual_seed(0)
        logits = control(torch.tensor(ROWS - 0.25, device=device))
        expected = torch.nn.functional.cross_entropy(logits, torch.tensor(labels, device=device))
        expected.backward()
        assert next_draw.equal(torch.rand(2, device=device))
        assert_allclose(value, expected.item(), 1e-5)
        for name, each in control.named_parameters():
            assert_allclose(gradients[name], each.grad.cpu(), 1e-3, 1e-4, err_msg=name)
        if not has_buffers_as_arguments:
            torch.testing.assert_close(model.state_dict(), control.state_dict())
    jax.tree.map(numpy.testing.assert_array_equal, (buffers, x), before)
    assert all(each.grad is None for each in model.parameters())


@pytest.mark.parametrize("always", [True, False])
def test_each_backward_pass_gets_the_random_numbers_of_its_own_call(always, rows):
    def drop(x):
        return torch.dropout(x, 0.5, True) if always or x.min() > 0.75 else x

    bridged, ones = interop.bridge(drop, "torch"), jnp.ones((3, 64))
    results, pull_back = jax.vjp(jax.jit(jax.vmap(bridged)), ones)
    assert (pull_back(ones)[0] == results).all() and (results[0] != results[1]).any()
    assert jax.jit(lambda x: bridged(x) - bridged(x))(ones[0]).any()


def test_a_torch_result_that_is_not_used_gives_no_nan(rows):
    several = interop.bridge(lambda x: (x * 2, x.sqrt(), x.argmax(), torch.ones(2)), "torch")
    assert (jax.grad(lambda x: several(x)[0].sum() + several(x)[3].sum())(rows * 0) == 2).all()
    assert several(rows)[2].item() == 5


def test_a_function_may_use_autograd_itself(rows):
    def force(x):
        return -torch.autograd.grad((x.requires_grad_() ** 3).sum(), x, create_graph=True)[0]

    bridged = interop.bridge(force, "torch")
    with torch.no_grad():
        assert_allclose(bridged(rows), -3 * ROWS**2, 1e-6)
        assert_allclose(jax.grad(lambda x: bridged(x).sum())(rows), -6 * ROWS, 1e-6)


def test_a_function_may_keep_its_input(rows):
    kept = []
    result = interop.bridge(lambda x: kept.append(x) or x + 1, "torch")(rows)
    assert_allclose(result, ROWS + 1)
    assert_allclose(kept[-1].cpu(), ROWS)


class Remembering(torch.nn.Linear):
    def forward(self, x):
        self.last = super().forward(x)
        return self.last


class Averaging(torch.nn.Linear):
    def __init__(self):
        super().__init__(3, 4)
        self.register_buffer("mean", torch.zeros(3))

    def forward(self, x):
        self.mean = 0.5 * self.mean + 0.5 * x.detach().mean(0)
        return super().forward(x - self.mean)


MODULES = {
    "it assigns to a buffer": Averaging,
    "it keeps its weights": lambda: torch.nn.LSTM(3, 4),
    "it keeps a graph": lambda: Remembering(3, 4),
    "it reads its state": lambda: torch.nn.utils.parametrizations.spectral_norm(
        torch.nn.Linear(3, 4)
    ),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_module_that_is_called_twice_before_its_backward_pass(name, device, rows):
    def total(function, parameters, x):
        return (function(parameters, x)[0].sum() + function(parameters, x * 2)[0].sum()) ** 2

    def caller(module):
        return lambda parameters, x: torch.func.functional_call(module, parameters, x)

    model = MODULES[name]().to(device)
    for each in model.buffers():
        each.normal_()
    control = copy.deepcopy(model)
    parameters = interop.convert(dict(model.named_parameters()), rows, copy=True)
    found = jax.grad(total, 1)(interop.bridge(caller(model), "torch"), parameters, rows)
    total(caller(control), {}, torch.tensor(ROWS, device=device)).backward()
    for key, each in control.named_parameters():
        assert_allclose(found[key], each.grad.cpu(), 1e-3, 1e-4)
    torch.testing.assert_close(model.state_dict(), control.state_dict())


def test_a_compiled_function_stays_compiled(rows):
    graphs = []
    double = torch.compile(lambda x: x * 2, backend=lambda graph, _: graphs.append(graph) or graph)
    assert_allclose(interop.bridge(double, "torch")(rows), ROWS * 2)
    assert len(graphs) == 1


def test_a_function_that_refuses_made_up_values(rows):
    matrix = rows @ rows.T
    found = interop.bridge(torch.linalg.cholesky, "torch")(matrix)
    assert_allclose(found, numpy.linalg.cholesky(matrix), 1e-3)


def test_torch_gets_jaxs_own_memory(rows):
    addresses = []
    interop.bridge(lambda x: addresses.append(x.data_ptr()) or x + 1, "torch")(rows).tolist()
    assert addresses[-1] == rows.unsafe_buffer_pointer()


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_a_result_of_the_trial_run_never_reaches_the_caller(rows, transform):
    for function, kind in (
        (lambda x: x.sum().item(), "float"),
        (lambda x: torch.distributions.Normal(x, 1), "Normal"),
    ):
        with pytest.raises(TypeError, match=f"gave a {kind}, which is no tensor"):
            transform(interop.bridge(function, "torch"))(rows)
    doubled, width = transform(interop.bridge(lambda x: (2 * x, x.shape[1]), "torch"))(rows)
    assert width == 3 and doubled.tolist() == (2 * ROWS).tolist()


def test_a_constant_that_both_trial_runs_agree_on_is_checked_too(rows):
    with pytest.raises(Exception, match="int, which is no tensor"):
        interop.bridge(lambda x: x.argmax().item(), "torch")(rows)


def test_what_a_torch_function_cannot_do_in_jax(rows, device):
    def fails(function, message):
        with pytest.raises(Exception, match=message):
            jax.grad(lambda x: interop.bridge(function, "torch")(x)[0].sum())(rows).tolist()

    own = torch.Generator(device)
    fails(lambda x: x[x > 0.25], "shapes and dtypes cannot depend on values")
    fails(lambda x: (x, x.sum().item()), "gave a float, which is no tensor")
    fails(lambda x: x * torch.rand(3, generator=own, device=x.device), "generator of its own")
    fails(lambda x: x @ x, "cannot be multiplied")
    with pytest.raises(Exception, match="changed its array 0 in place"):
        interop.bridge(lambda x: x.zero_() if x.min() < 0.25 else x, "torch")(rows + 0).tolist()
