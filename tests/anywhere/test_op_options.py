"""The options of an op, on the host and on a GPU alike."""

import weakref

import numpy
import pytest
from support.ops import BASE, arrays, is_jax, like, product, relu, scale, values, weighted_sum

import interop

IMAGES = numpy.arange(-60, 60, dtype="float32").reshape(2, 3, 4, 5)


def outcomes(function, *arrays):
    """Its result and torch's gradients."""
    arrays = [each.detach().requires_grad_() for each in arrays]
    result = function(*arrays)
    (result * result).sum().backward()
    return [values(result), *(None if x.grad is None else values(x.grad) for x in arrays)]


def test_a_list_a_number_and_an_optional_input(make):
    x, y = make(BASE), make(BASE + 1)
    for bias, added in (([], 0), ([None], 0), ([y], BASE + 1)):
        result = weighted_sum([x, y, x], 0.5, *bias)
        assert type(result) is type(x)
        assert values(result) == ((3 * BASE + 1) / 2 + added).tolist()
    assert values(weighted_sum((x,), 3)) == (3 * BASE).tolist()


@pytest.mark.parametrize(
    ("first", "number", "dtype"),
    [
        ("float16", 0.5, "float32"),
        ("float64", 0.1, "float64"),
        ("complex64", 1j, "complex64"),
        ("float32", 7, "int32"),
        ("int64", 1 << 40, "int64"),
        ("float32", True, "bool"),
        ("float32", numpy.float16(2), "float16"),
    ],
)
def test_the_type_of_a_number(make, first, number, dtype):
    x = make(BASE.astype(first))
    if is_jax(x) and x.dtype != first:
        return
    second = interop.op(out=lambda x, y: like(y))(lambda _, out, x, y: out.copy_from(y))
    assert (values(second(x, number)), interop.wrap(second(x, number)).dtype) == (number, dtype)


def test_wrong_numbers_and_lists(make):
    with pytest.raises(OverflowError, match="out of bounds for int32"):
        product(make(BASE), 1 << 40)
    for first in (2.0, None, []):
        with pytest.raises(TypeError, match="needs an array, passed by position, before any"):
            product(first, 2.0)
    with pytest.raises(TypeError, match="op weighted_sum.*by keyword"):
        weighted_sum([make(BASE), "2"], 1)


def test_a_list_that_is_written(tensor):
    import torch

    @interop.op(out=None, writes=["weights", "count"])
    def descend(stream, weights, gradients, rate, count=None):
        for pair in zip(weights, gradients, strict=True):
            weight, gradient, by = arrays(stream, *pair, rate)
            weight -= by * gradient

    def step(weights, rate):
        descend(weights, [2 * each for each in weights], rate)

    for function in (step, torch.compile(step, fullgraph=True)):
        weights = [tensor(BASE), tensor(BASE).T]
        function(weights, 0.25)
        assert [*map(values, weights)] == [(BASE / 2).tolist(), (BASE.T / 2).tolist()]
    with pytest.raises(ValueError, match="writes to weights"):
        descend([tensor(BASE), tensor(BASE).requires_grad_()], [], 1.0)


@pytest.mark.parametrize("bias", ["given", "None", "left out"])
def test_the_gradients_of_a_list(tensor, jax_array, bias):
    import jax
    import torch

    def ours(x, y, w):
        return weighted_sum([x, y * y], w, *{"given": [y], "None": [None], "left out": []}[bias])

    def native(x, y, w):
        return (x + y * y) * w + (y if bias == "given" else 0)

    given = BASE[:2, :2], BASE[:2, 2:4], numpy.array(2, "float32")
    expected = outcomes(native, *map(tensor, given))
    for function in (ours, torch.compile(ours, fullgraph=True)):
        assert outcomes(function, *map(tensor, given)) == expected
    gradient = jax.grad(lambda *each: (ours(*each) ** 2).sum(), (0, 1, 2))
    assert [*map(values, jax.jit(gradient)(*map(jax_array, given)))] == expected[1:]


def test_a_rule_for_one_list(tensor):
    add = interop.op(out=lambda terms: like(terms[0]))(lambda _, out, terms: out.fill(1))
    for rule in (lambda up, terms: [up, None], lambda up, terms: ([up, None],)):
        add.gradient(rule)
        assert outcomes(lambda x, y: add([x, y]), tensor(BASE[0]), tensor(BASE[0]))[1:] == [
            [2] * 6,
            None,
        ]
    for rule, message in (
        (lambda up, terms: up, "must give a list of 2 for input 0"),
        (lambda up, terms: [up, up[0]], r"gave shape \(6,\) for input 0\[1\]"),
    ):
        add.gradient(rule)
        with pytest.raises(ValueError, match=message):
            outcomes(lambda x, y: add([x, y]), tensor(BASE), tensor(BASE))


def test_a_number_that_changes_compiles_nothing_again(tensor, jax_array):
    import jax
    import torch

    traces = []

    def out(x, y):
        traces.append(y.dtype)
        return like(x)

    times = interop.op(out=out)(lambda s, out, x, y: numpy.multiply(*arrays(s, x, y, out)))
    x, jitted = jax_array(BASE), jax.jit(lambda x, rate: times(x, rate))
    for rate in (0.5, 1.5, 2.5, 3.5):
        assert values(times(x, rate)) == values(jitted(x, rate)) == (BASE * rate).tolist()
    assert len(traces) <= 2
    with pytest.raises(TypeError, match="keyword gain of op scale is being traced"):
        jax.jit(lambda x, gain: scale(x, gain=gain))(x, 2.0)

    for rates in ((0.5, 1.5, 2.5, 3.5), (2, 3, 4, 5)):
        torch._dynamo.reset()
        compiled = torch.compile(lambda x, rate: times(x, rate), fullgraph=True)
        for turn, rate in enumerate(rates):
            with torch.compiler.set_stance("default" if turn < 2 else "fail_on_recompile"):
                assert values(compiled(tensor(BASE), rate)) == (BASE * rate).tolist()


def test_only_what_the_rule_needs_is_saved(tensor, jax_array):
    import jax
    import torch

    for op, is_saved in ((relu, False), (scale, True)):
        x = tensor(BASE - 9).requires_grad_() * 1
        result, memory = op(x), weakref.ref(x.untyped_storage())
        del x
        interop.drain()
        assert (memory() is not None) == is_saved and result.requires_grad
    x = BASE - 9
    assert outcomes(relu, tensor(x)) == outcomes(torch.relu, tensor(x))
    assert outcomes(torch.compile(relu, fullgraph=True), tensor(x)) == outcomes(relu, tensor(x))
    result, pull_back = jax.vjp(relu, jax_array(x))
    assert [*map(values, jax.tree.leaves(pull_back))] == [values(result)]
    assert values(pull_back(jax_array(BASE))[0]) == (BASE * (x > 0)).tolist()
    with pytest.raises(ValueError, match="needs names 'stream', which is no output or input"):
        relu.gradient(needs="stream")(print)


def test_a_list_is_let_go_when_the_call_returns(tensor):
    x = tensor(BASE)
    alive = weakref.ref(x)
    weighted_sum([x, x], 2, None)
    del x
    interop.drain()
    assert alive() is None


def test_higher_derivatives_of_a_rule_that_uses_the_output(tensor, jax_array):
    import jax
    import torch

    exp = interop.op(out=like)(lambda s, out, x: numpy.exp(*arrays(s, x, out)))
    exp.gradient(needs=["out"])(lambda upstream, out: upstream * out)
    x = tensor(BASE[:2, :2].astype("float64") / 9).requires_grad_()
    assert torch.autograd.gradcheck(exp, x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(exp, x)
    hessian = jax.hessian(lambda x: exp(x).sum())(jax_array(BASE[0]))
    numpy.testing.assert_allclose(hessian, numpy.diag(numpy.exp(BASE[0])), 1e-6)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        exp(x).mul_(2).sum().backward()


@pytest.mark.parametrize(
    ("view", "order"),
    [
        (lambda x: x, (0, 1, 2, 3)),
        (lambda x: x.transpose(0, 3, 1, 2), (0, 2, 3, 1)),
        (lambda x: x.T, (3, 2, 1, 0)),
        (lambda x: x.transpose(0, 3, 1, 2)[:, ::2, 1:], (0, 2, 3, 1)),
        (lambda x: x.transpose(0, 3, 1, 2)[:1], (0, 2, 3, 1)),
    ],
)
def test_an_output_follows_the_first_inputs_order(make, view, order):
    made = make(IMAGES)
    if is_jax(made):
        assert values(relu(view(made))) == view(IMAGES).clip(0).tolist()
        return
    x = view(interop.wrap(made)).to_like(made)
    result = relu(x)
    assert type(result) is type(made) and values(result) == view(IMAGES).clip(0).tolist()
    assert interop.wrap(result).transpose(order).is_c_contiguous


def test_other_inputs_are_brought_to_that_order(tensor):
    seen = []

    @interop.op(out=lambda x, y, row: [like(x), like(row)], order="K")
    def look(_, out, out_row, x, y, row):
        seen.append((x.handle, [each.strides for each in (out, x, y, out_row, row)]))
        out.copy_from(y), out_row.fill(0)

    x = tensor(BASE).T
    assert values(look(x, tensor(BASE.T.copy()), x[0])[0]) == BASE.T.tolist()
    assert seen == [(x.data_ptr(), [(4, 24)] * 3 + [(4,)] * 2)]


def test_channels_last_under_torch_compile(tensor):
    import torch

    def last(array):
        return tensor(array).contiguous(memory_format=torch.channels_last)

    compiled = torch.compile(lambda x: relu(x + 1).mul(2), fullgraph=True)
    for x in (last(IMAGES), last(IMAGES[:, :, 1:, 2:]), last(IMAGES[:1]), tensor(IMAGES)):
        assert outcomes(compiled, x) == outcomes(lambda x: (x + 1).relu() * 2, x)
        assert compiled(x).stride()[1:] == relu(x).stride()[1:] == x.stride()[1:]
    x = last(IMAGES).requires_grad_()
    assert set(torch.library.opcheck(relu.torch_op(x), (x,)).values()) == {"SUCCESS"}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("batched", [True, False])
def test_vmap_calls_a_batched_body_once(tensor, jax_array, batched):
    import jax
    import torch

    calls = []

    @interop.op(out=lambda x, w: (x.shape[:-1], x.dtype), batched=batched)
    def dot(stream, out, x, w):
        calls.append(x.shape)
        out, x, w = arrays(stream, out, x, w)
        out[...] = (x * w).sum(-1)

    dot.gradient(lambda upstream, x, w: (upstream[..., None] * w, upstream[..., None] * x))
    x, w = IMAGES[0], BASE[0, :4]
    for vmap, grad, make in (
        (torch.vmap, torch.func.grad, tensor),
        (jax.vmap, jax.grad, jax_array),
    ):
        calls.clear()
        twice = vmap(vmap(dot, (1, None)), (0, None))
        assert values(twice(make(x), make(w))) == (x * w[:, None]).sum(1).tolist()
        assert calls == ([(3, 5, 4)] if batched else [(4,)] * 15)
        gradient = grad(lambda w, f=twice, x=make(x): f(x, w).sum())(make(w))  # noqa: B008
        assert values(gradient) == x.sum((0, 2)).tolist()


def test_what_a_batched_op_cannot_do_in_torch(tensor):
    import torch

    total = interop.op(out=lambda x: ((), x.dtype), batched=True)(lambda _, out, x: None)
    with pytest.raises(ValueError, match="its `out` must keep a leading axis"):
        torch.vmap(total)(tensor(BASE))
    put = interop.op(out=None, writes="to", batched=True)(lambda _, to, x: to.copy_from(x))
    with pytest.raises(ValueError, match="cannot write to an input that is not mapped"):
        torch.vmap(lambda x: put(tensor(BASE[0]), x) or x)(tensor(BASE))
    target = tensor(0 * BASE)
    torch.vmap(lambda to, x: put(to, x) or x)(target, tensor(BASE))
    assert values(target) == BASE.tolist()


@pytest.mark.parametrize(
    ("policy", "given", "expected"),
    [
        (None, "float32", "float32"),
        ("low", "float32", "float16"),
        ("low", "float64", "float64"),
        ("float32", "float16", "float32"),
        ("registered", "float16", "float32"),
    ],
)
def test_autocast(tensor, policy, given, expected):
    import torch

    @interop.op(out=like, autocast=None if policy == "registered" else policy, writes="state")
    def step(_, out, x, state):
        out.copy_from(x), state.fill(1)

    step.gradient(lambda upstream, x, state: (upstream, None))
    x = tensor(BASE.astype(given))
    if policy == "registered":
        torch.library.register_autocast(step.torch_op(x, x), x.device.type, torch.float32)
    torch._dynamo.reset()
    for function in (step, torch.compile(step, fullgraph=True)):
        leaf, state = x.clone().requires_grad_(), tensor(BASE.astype(given))
        assert function(x, state.clone()).dtype == x.dtype
        with torch.autocast(x.device.type, torch.float16):
            result = function(leaf, state)
        result.sum().backward()
        assert str(result.dtype) == f"torch.{expected}" and leaf.grad.dtype == x.dtype
        assert leaf.grad.unique().tolist() == state.unique().tolist() == [1]


def test_jaxs_linear_transpose(jax_array):
    import jax

    x, w = jax_array(BASE), jax_array(BASE + 1)
    cases = [
        (lambda x: scale(x.T, gain=3).T, 3 * BASE),
        (jax.jit(lambda x: product(w, x)), BASE * (BASE + 1)),
        (lambda x: jax.vmap(product, (0, None))(x, w[0]), BASE * (BASE[0] + 1)),
        (lambda x: weighted_sum([x, x], 2.0), 4 * BASE),
    ]
    for function, expected in cases:
        assert values(jax.linear_transpose(function, x)(x)[0]) == expected.tolist()
    for function in (relu, lambda x: product(x, x)):
        with pytest.raises(TypeError, match="cannot transpose op .*: it is not linear"):
            jax.linear_transpose(function, x)(x)


def test_jaxs_solver_transposes_an_op(jax_array):
    import jax
    from jax.scipy.sparse.linalg import gmres

    def gradient(times):
        solve = lambda w, b: gmres(lambda x: times(w, x), b, tol=1e-6)[0].sum()  # noqa: E731
        return jax.grad(solve, (0, 1))(jax_array(BASE[1]), jax_array(BASE[2]))

    numpy.testing.assert_allclose(gradient(product), gradient(jax.numpy.multiply), 1e-3)
