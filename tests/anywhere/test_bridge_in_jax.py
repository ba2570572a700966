"""A torch function inside JAX, beside the same one written in JAX."""

import copy
import functools
import gc
import random
import weakref

import numpy
import pytest
from support.bridges import (
    ROWS,
    Point,
    Scaled,
    both_ways,
    enable_x64,
    jax,
    nested,
    torch,
    torch_wave,
)

import interop

jnp, assert_allclose = jax.numpy, numpy.testing.assert_allclose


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
    assert_allclose(bridged(rows), -3 * ROWS**2, 1e-6)
    with torch.no_grad():
        assert_allclose(jax.jit(bridged)(rows), -3 * ROWS**2, 1e-6)
        assert_allclose(jax.grad(lambda x: bridged(x).sum())(rows), -6 * ROWS, 1e-6)


@both_ways
def test_a_function_may_keep_its_input(jit, rows):
    kept = []
    result = jit(interop.bridge(lambda x: kept.append(x) or x + 1, "torch"))(rows)
    assert_allclose(result, ROWS + 1)
    assert_allclose(torch.stack(kept).cpu(), [ROWS])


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


class Recurrent(torch.nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.carried, self.steps = {"state": torch.zeros(())}, 0

    def forward(self, x):
        self.steps += 1
        y = super().forward(x).tanh() * (self.steps + self.carried["state"])
        self.carried["state"] = y.detach().mean()
        return y


MODULES = {
    "it has a state and a counter": Recurrent,
    "it assigns to a buffer": Averaging,
    "it keeps its weights": lambda: torch.nn.LSTM(3, 4),
    "it keeps a graph": lambda: Remembering(3, 4),
    "it reads its state": lambda: torch.nn.utils.parametrizations.spectral_norm(
        torch.nn.Linear(3, 4)
    ),
}


@both_ways
@pytest.mark.parametrize("name", MODULES)
def test_a_module_that_is_called_twice_before_its_backward_pass(name, jit, device, rows):
    def total(function, parameters, x):
        return (function(parameters, x)[0].sum() + function(parameters, x * 2)[0].sum()) ** 2

    def caller(module):
        return lambda parameters, x: torch.func.functional_call(module, parameters, x)

    model = MODULES[name]().to(device)
    for each in model.buffers():
        each.normal_()
    control = copy.deepcopy(model)
    parameters = interop.convert(dict(model.named_parameters()), rows, copy=True)
    found = jit(jax.grad(functools.partial(total, interop.bridge(caller(model), "torch"))))
    found = jax.block_until_ready(found(parameters, rows))
    total(caller(control), {}, torch.tensor(ROWS, device=device)).backward()
    for key, each in control.named_parameters():
        assert_allclose(found[key], each.grad.cpu(), 1e-3, 1e-4)
    torch.testing.assert_close(model.state_dict(), control.state_dict())


@both_ways
def test_a_compiled_function_stays_compiled(jit, rows):
    graphs = []
    double = torch.compile(lambda x: x * 2, backend=lambda graph, _: graphs.append(graph) or graph)
    assert_allclose(jit(interop.bridge(double, "torch"))(rows), ROWS * 2)
    assert len(graphs) == 1
    labels = jit(interop.bridge(torch.compile(lambda i: i + 1, fullgraph=True), "torch"))
    assert labels(jnp.arange(2)).tolist() == [1, 2]


def test_a_function_that_refuses_made_up_values(rows):
    matrix = rows @ rows.T
    found = jax.jit(interop.bridge(torch.linalg.cholesky, "torch"))(matrix)
    assert_allclose(found, numpy.linalg.cholesky(matrix), 1e-3)


def test_under_jit_torch_gets_jaxs_own_memory(rows):
    addresses = set()
    jax.jit(interop.bridge(lambda x: addresses.add(x.data_ptr()) or x + 1, "torch"))(rows).tolist()
    assert rows.unsafe_buffer_pointer() in addresses


def test_a_result_of_the_trial_run_never_reaches_the_caller(rows):
    total = interop.bridge(lambda x: x.sum().item(), "torch")
    assert total(rows) == pytest.approx(2.1)
    with pytest.raises(TypeError, match="gave a float, which is no tensor"):
        jax.jit(total)(rows)
    doubled, width = jax.jit(interop.bridge(lambda x: (2 * x, x.shape[1]), "torch"))(rows)
    assert width == 3 and doubled.tolist() == (2 * ROWS).tolist()


def test_a_constant_that_both_trial_runs_agree_on_is_checked_too(rows):
    with pytest.raises(Exception, match="int, which is no tensor"):
        jax.jit(interop.bridge(lambda x: x.argmax().item(), "torch"))(rows).tolist()


def test_what_a_torch_function_can_do_only_outside_jit(rows, device):
    own = torch.Generator(device)
    for function, message in [
        (lambda x: x[x > 0.25], "shapes and dtypes cannot depend on values"),
        (lambda x: (x, x.sum().item()), "gave a float, which is no tensor"),
        (lambda x: x * torch.rand(3, generator=own, device=x.device), "generator of its own"),
        (lambda x: x.mul_(2) if x.min() < 0.25 else x, "changed its array 0 in place"),
    ]:
        slope = jax.grad(lambda x, f=function: interop.bridge(f, "torch")(x)[0].sum())
        assert slope(rows).any() and rows.tolist() == ROWS.tolist()
        with pytest.raises(Exception, match=message):
            jax.jit(slope if "place" not in message else interop.bridge(function, "torch"))(
                rows + 0
            ).tolist()


def test_outside_jit_it_runs_once_and_its_graph_goes_with_jaxs(rows):
    saved = []

    def function(x):
        saved.append(weakref.ref((y := x.exp()).untyped_storage()))
        return y.sin()

    bridged = interop.bridge(function, "torch")
    assert_allclose(
        jax.grad(lambda x: bridged(x).sum())(rows),
        numpy.exp(ROWS) * numpy.cos(numpy.exp(ROWS)),
        1e-4,
    )
    gc.collect()
    assert [each() for each in saved] == [None]


@both_ways
def test_the_callers_autocast_holds(jit, rows, device):
    bridged = interop.bridge(lambda x: x @ x.T, "torch")
    assert jit(lambda x: bridged(x))(rows).dtype == "float32"
    with torch.autocast(device, torch.bfloat16):
        product, pull_back = jax.vjp(jit(lambda x: bridged(x)), rows)
    assert product.dtype == "bfloat16"
    assert_allclose(pull_back(jnp.ones_like(product))[0], 2 * ROWS.sum(0) * [[1], [1]], 2e-2)


@both_ways
def test_integers_cross_unchanged_or_raise(jit, rows):
    def call(function, *arrays):
        return jit(interop.bridge(function, "torch"))(*arrays).tolist()

    numbers = jnp.array([123456789, 1])
    assert call(lambda x: (x << 13) >> 17, numbers) == ((numbers << 13) >> 17).tolist()
    assert call(lambda x: x.view(torch.float32), numbers) == numbers.view("float32").tolist()
    assert call(lambda i: torch.nn.functional.one_hot(i[1:] + 1, 3), numbers) == [[0, 0, 1]]
    for wide in (lambda x: x.long() * 100_000, lambda x: x.double() + 0.5):
        with pytest.raises(Exception, match="64 values that would change"):
            call(wide, numbers)


@pytest.mark.parametrize("transform", [jax.jit, jax.checkpoint, jax.vmap])
@pytest.mark.parametrize("draw", [random.random, numpy.random.rand, lambda: torch.rand(()).item()])
def test_the_gradient_has_the_random_numbers_of_the_forward_pass(draw, transform, rows):
    def seed():
        random.seed(0), numpy.random.seed(0), torch.manual_seed(0)

    scaled, ones = transform(interop.bridge(lambda x: x * draw(), "torch")), jnp.ones((1, 3))
    seed()
    result, pull_back = jax.block_until_ready(jax.vjp(scaled, ones))
    found = [result[0, 0], draw(), pull_back(ones)[0][0, 0].item(), draw()]
    seed()
    assert_allclose(found, [(first := draw()), draw(), first, draw()], 1e-6)


def test_a_scan_draws_anew_in_each_step_under_grad(rows):
    noisy = interop.bridge(lambda x: x * torch.rand_like(x), "torch")
    steps, pull_back = jax.vjp(
        lambda x: jax.lax.scan(lambda _, __: (None, noisy(x)), None, length=3)[1], jnp.ones(())
    )
    assert len(set(steps.tolist())) == 3
    assert_allclose(pull_back(jnp.ones(3))[0], steps.sum(), 1e-6)


@pytest.mark.parametrize("change", ["weights", "mode", "generator"])
def test_a_repeated_pass_that_differs_raises(change, rows, device):
    layer = torch.nn.Sequential(torch.nn.Linear(3, 16), torch.nn.Dropout()).to(device).eval()
    own = numpy.random.default_rng(0)
    bridged = interop.bridge(
        lambda x: layer(x) * (own.random() if change == "generator" else 1), "torch"
    )
    result, pull_back = jax.block_until_ready(jax.vjp(jax.jit(bridged), rows))
    layer.train(change == "mode")
    layer[0].weight.data.add_(0.001 if change == "weights" else 0)
    with pytest.raises(Exception, match="gave other results when its backward pass repeated it"):
        pull_back(result)[0].tolist()


def test_two_dropouts_that_were_traced_in_eval_mode_are_not_merged(rows):
    layer = torch.nn.Dropout().eval()
    bridged = interop.bridge(layer, "torch")
    views = jax.jit(lambda x: bridged(x) - bridged(x))
    assert not views(jnp.ones(64)).any()
    layer.train()
    assert views(jnp.ones(64)).any()


def test_the_trial_run_leaves_nothing_in_a_closure(rows, device):
    total, history, own = torch.zeros(3, device=device), [], random.Random(0)

    def step(x):
        nonlocal total
        total = total + x[0]
        history.append(own.random())
        return total * len(history)

    assert_allclose(jax.jit(interop.bridge(step, "torch"))(rows), ROWS[0])
    assert history == [random.Random(0).random()]


def test_a_trial_run_gets_real_values_or_the_example(rows, device):
    def packed(x, lengths):
        return torch.nn.utils.rnn.pack_padded_sequence(x, lengths.cpu(), True).data.sum()

    lengths, bridged = jnp.array([3, 2]), interop.bridge(packed, "torch")
    for found in (
        bridged(rows, lengths),
        jax.vmap(interop.bridge(packed, "torch"))(rows[None], lengths[None])[0],
        jax.jit(lambda x: interop.bridge(packed, "torch")(x, lengths))(rows),
        jax.jit(interop.bridge(packed, "torch", example=(None, numpy.array([1, 1]))))(
            rows, lengths
        ),
        jax.jit(interop.bridge(packed, "torch", example={"lengths": lengths}))(
            rows, lengths=lengths
        ),
    ):
        assert_allclose(found, 1.5, 1e-6)
    with pytest.raises(RuntimeError, match="Give it real ones"):
        jax.jit(bridged)(rows, lengths)
    with pytest.raises(ValueError, match=r"example has an array of shape \(1,\) for one of \(2,\)"):
        jax.jit(interop.bridge(packed, "torch", example=(None, numpy.ones(1))))(rows, lengths)


def test_the_calls_of_a_function_that_has_a_state_keep_their_order(rows, device):
    total = torch.zeros((), device=device)
    step = jax.jit(interop.bridge(lambda x: total.mul_(10).add_(x).clone(), "torch"))

    @jax.jit
    def program(matrix):
        slow_one = jax.lax.fori_loop(0, 20, lambda _, v: v @ matrix, matrix)[0, 0]
        return [step(slow_one), step(2.0), *jax.vmap(step)(jnp.array([3.0, 4.0]))]

    assert [each.item() for each in program(jnp.eye(300))] == [1, 12, 123, 1234]


def test_an_error_ends_with_its_call(rows):
    def drop(x):
        assert x.min() > 0, "it is negative"
        return torch.dropout(x, 0.0, True) + 0 * torch.rand_like(x)

    bridged = jax.jit(interop.bridge(drop, "torch"))
    with pytest.raises(Exception, match="it is negative"):
        bridged(-rows).tolist()
    assert_allclose(bridged(rows), ROWS)
