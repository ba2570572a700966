"""What an op does on the host and on a GPU alike."""

import contextlib
import weakref

import numpy
import pytest
from support.ops import (
    BASE,
    add_into,
    arrays,
    double_and_count,
    is_jax,
    like,
    no_rule,
    product,
    scale,
    swap,
    values,
)

import interop


@contextlib.contextmanager
def raises(kind, match):
    """JAX puts a callback's error in one of its own, and keeps the text."""
    with pytest.raises(Exception, match=match) as caught:
        yield
    assert isinstance(caught.value, kind) or "callback" in str(caught.value)


def test_a_result_is_of_the_callers_kind(make):
    x = make(BASE)
    for result, gain in ((scale(x), 2), (scale(x, gain=3), 3), (scale(x, gain=0.5), 0.5)):
        assert type(result) is type(x) and values(result) == (BASE * gain).tolist()
        assert interop.wrap(result).device_id == interop.wrap(x).device_id
    assert (scale.__name__, scale.__doc__) == ("scale", "Multiplies.")


@pytest.mark.parametrize("shape", [(), (0, 3), (1,)])
def test_odd_shapes(make, shape):
    assert values(scale(make(numpy.ones(shape, "float32")))) == numpy.full(shape, 2).tolist()


def test_several_outputs(make):
    doubled, count = double_and_count(make(BASE), axes=(1,))
    assert (values(doubled), values(count)) == ((2 * BASE).tolist(), [3, 6, 6, 6])


def test_inputs_of_other_libraries_in_any_layout(make, make_other):
    other = interop.wrap(make_other(BASE.T.copy()))
    assert values(product(make(BASE), other[::-1].T)) == (BASE * BASE[:, ::-1]).tolist()
    assert values(product(make(BASE), make_other(BASE))) == (BASE * BASE).tolist()


def test_layouts_stay_as_they_are_if_asked(tensor):
    seen = []
    look = interop.op(out=None, contiguous=False)(lambda _, x: seen.append((x.handle, x.strides)))
    x = tensor(BASE).T
    assert look(x) is None and seen == [(x.data_ptr(), (4, 24))]


def test_an_op_with_no_outputs_writes_its_inputs(make):
    total = make(BASE)
    if is_jax(total):
        seen = []
        interop.op(out=None)(lambda _, x: seen.append((x.readonly, numpy.array(x).sum())))(total)
        __import__("jax").effects_barrier()
        assert seen == [(True, BASE.sum())]
        with pytest.raises(ValueError, match="writes to state, which is read-only"):
            swap(total, total)
        return
    assert add_into(total, make(BASE)) is None
    add_into(interop.wrap(total)[:, ::2], interop.wrap(make(BASE))[:, 1::2])
    expected = 2 * BASE
    expected[:, ::2] += BASE[:, 1::2]
    assert values(swap(make(BASE), total)) == expected.tolist() and values(total) == BASE.tolist()


def test_empty_like(make):
    x = make(BASE)
    for options, shape, dtype in (({}, (4, 6), "f4"), ({"shape": 5, "dtype": "int8"}, (5,), "i1")):
        made = interop.empty_like(x, **options)
        buffer = interop.wrap(made)
        assert type(made) is type(x) and (buffer.shape, buffer.dtype) == (shape, dtype)
        assert buffer.device_id == interop.wrap(x).device_id
    with pytest.raises(ValueError, match="negative"):
        interop.empty_like(x, -1)


@pytest.mark.parametrize("keep", [lambda x: x, lambda x: x[1:]], ids=["itself", "a view"])
def test_a_buffer_kept_past_the_body(make, keep):
    kept = []
    leaky = interop.op(out=like)(lambda _, out, x: kept.append(keep(x)))
    x = make(BASE)
    with (
        raises(BufferError, "body of op <lambda> kept one")
        if is_jax(x)
        else contextlib.nullcontext()
    ):
        values(leaky(x))
    assert kept[0].is_closed and "closed" in repr(kept[0])
    with pytest.raises(ValueError, match="valid only until the body returned"):
        kept.pop().to_numpy(copy=True)


def test_an_array_kept_past_the_body_keeps_its_memory(tensor):
    kept = []
    result = interop.op(out=like)(lambda s, out, x: kept.extend(arrays(s, out)))(tensor(BASE))
    alive = weakref.ref(result)
    del result
    assert alive() is not None
    kept.clear()
    interop.drain()
    assert alive() is None


@pytest.mark.parametrize(
    ("out", "kind"),
    [
        (lambda x: x.shape, TypeError),
        (lambda x: ((-1, 2), x.dtype), ValueError),
        (lambda x: [(x.shape, "floaty")], TypeError),
        (lambda x: ((1.5,), x.dtype), TypeError),
        (lambda x: (x.shape, x.dtype, 3), ValueError),
    ],
)
def test_a_wrong_output_shape(make, out, kind):
    with pytest.raises(kind, match=r"`out` of op <lambda> must give \(shape, dtype\)"):
        interop.op(out=out)(lambda *_: None)(make(BASE))


def test_a_body_that_returns_its_result_or_fails(make):
    returning = interop.op(out=like)(lambda stream, out, x: arrays(stream, x)[0] * 2)
    with raises(TypeError, "must write into the outputs"):
        values(returning(make(BASE)))
    with raises(ZeroDivisionError, "division by zero"):
        values(interop.op(out=like)(lambda *_: 1 / 0)(make(BASE)))
    with pytest.raises(TypeError, match="input 1 of op product.*by keyword"):
        product(make(BASE), "2")
    assert values(scale(make(BASE))) == (2 * BASE).tolist()


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_torchs_gradient_checks(tensor, dtype):
    import torch

    x, y = (
        tensor(((BASE[:2, :2] + k) * (1 + 1j if "c" in dtype else 1)).astype(dtype)) for k in (1, 2)
    )
    inputs = x.T.requires_grad_(), y.requires_grad_()
    function = lambda x, y: double_and_count(scale(product(x, y), gain=3), axes=(1,))[0]  # noqa: E731
    if "c" in dtype:
        function = product
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, inputs)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_jaxs_gradient_checks(jax_array, dtype):
    import jax
    from jax.test_util import check_grads

    from interop.adapters.jax.dtypes import enable_x64

    def function(x, y):
        both = scale(product(x, y), gain=3)
        return both if "c" in dtype else double_and_count(both, axes=(1,))[0]

    with enable_x64():
        x = jax_array((BASE[:2, :2] * (0.1 + 0.2j if "c" in dtype else 0.1)).astype(dtype))
        check_grads(jax.jit(function), (x, x + 1), order=1 if "c" in dtype else 2)


def test_gradients_under_jax_vmap(jax_array):
    import jax

    x = jax_array(BASE[:2, :2])
    rows = jax.grad(lambda x: jax.vmap(lambda row: product(row, x[0]))(x).sum())(x)
    assert numpy.allclose(rows, jax.grad(lambda x: (x * x[0]).sum())(x))
    assert numpy.allclose(jax.jacfwd(scale)(x[0]), 2 * numpy.eye(2))


def test_gradients_beside_another_librarys_array_and_under_torch_func(tensor):
    import torch

    weigh = interop.op(out=like)(lambda s, out, x, w: numpy.multiply(*arrays(s, x, w, out)))
    weigh.gradient(lambda upstream, x, w: (weigh(upstream, w), None))
    x = tensor(BASE).requires_grad_()
    weigh(x, interop.wrap(tensor(BASE + 1))).sum().backward()
    assert x.grad.tolist() == (BASE + 1).tolist()
    gradient = torch.func.grad(lambda row: product(row, row).sum())
    assert torch.vmap(gradient)(tensor(BASE)).tolist() == (2 * BASE).tolist()


@pytest.mark.parametrize(
    ("rule", "kind", "message"),
    [
        (
            None,
            NotImplementedError,
            "op no_rule has no gradient. Give it one with @no_rule.gradient",
        ),
        (lambda upstream, x: upstream[0], ValueError, r"gave shape \(6,\) for input 0"),
        (lambda upstream, x: (upstream, None), ValueError, "each of its 1 inputs, but gave 2"),
    ],
)
def test_a_missing_or_wrong_gradient(tensor, jax_array, rule, kind, message):
    import jax

    op = no_rule
    if rule:
        op = interop.op(out=like)(lambda _, out, x: out.copy_from(x))
        op.gradient(rule)
    result = op(tensor(BASE).requires_grad_())
    with pytest.raises(kind, match=message):
        result.sum().backward()
    with pytest.raises(kind, match=message):
        jax.grad(lambda x: op(x).sum())(jax_array(BASE))


def test_several_upstream_gradients_as_one_tuple(tensor):
    both = interop.op(out=lambda x: [like(x)] * 2)(lambda _, a, b, x: a.copy_from(x) or b.fill(0))
    both.gradient(lambda upstream, x: upstream[0] + 0 * upstream[1])
    x = tensor(BASE).requires_grad_()
    both(x)[0].sum().backward()
    assert x.grad.unique().tolist() == [1]


def test_autograd_hears_of_a_write(tensor):
    weight, x = tensor(BASE).requires_grad_(), tensor(BASE)
    loss = (weight * x).sum()
    add_into(x, weight.detach())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(ValueError, match="requires grad"):
        swap(x, weight)
    with pytest.raises(NotImplementedError, match="no gradient can pass through what it writes"):
        add_into(x, weight)


@pytest.mark.parametrize("how", ["eagerly", "in inference mode", "compiled", "in JAX"])
def test_a_write_that_was_not_declared_raises(how, tensor, jax_array):
    import torch

    @interop.op(out=like)
    def doubled(_, out, x):
        out.to_torch().copy_(x.to_torch()[:].mul_(2))

    function = torch.compile(doubled, fullgraph=True) if how == "compiled" else doubled
    with (
        pytest.raises(Exception, match="doubled wrote to its array 2, an input"),
        torch.inference_mode(how == "in inference mode"),
    ):
        function((jax_array if how == "in JAX" else tensor)(BASE.copy())).tolist()


def test_opcheck(tensor):
    import torch

    x = tensor(BASE).requires_grad_()
    for op, inputs, keywords in (
        (scale, (x,), {"gain": 3.0}),
        (product, (x.detach().T.requires_grad_(), tensor(BASE.T.copy())), {}),
        (double_and_count, (x,), {"axes": (1,)}),
        (add_into, (tensor(BASE), tensor(BASE)), {}),
        (swap, (tensor(BASE), tensor(BASE)), {}),
    ):
        results = torch.library.opcheck(op.torch_op(*inputs, **keywords), inputs, keywords)
        assert set(results.values()) == {"SUCCESS"}


def test_torch_compile(tensor):
    import torch

    seen = []
    note = interop.op(out=None, writes=())(lambda _, x: seen.append(x.shape))

    def function(x, total, gain):
        doubled, count = double_and_count(scale(x.T + 1, gain=gain), axes=(1,))
        add_into(total, count)
        note(total)
        return product(doubled, doubled).sum() + interop.empty_like(x, x.shape[0]).zero_().sum()

    compiled = torch.compile(function, fullgraph=True)
    for rows, gain in ((4, 3), (3, 3), (2, 0.5)):
        outcomes = []
        for each in (function, compiled):
            x, total = tensor(BASE[:rows]).requires_grad_(), tensor(numpy.ones(6, "int32"))
            loss = each(x, total, gain)
            loss.backward()
            outcomes.append((loss.item(), total.tolist(), x.grad.tolist()))
        assert outcomes[0] == outcomes[1]
    assert seen == [(6,)] * 6


def test_jax_jit(jax_array):
    import jax

    x = jax_array(BASE)
    function = jax.jit(lambda x: product(scale(x.T + 1, gain=3), x.T) + interop.empty_like(x.T) * 0)
    with jax.transfer_guard("disallow_explicit"):
        result = function(x).block_until_ready()
    assert values(result) == (3 * (BASE + 1) * BASE).T.tolist()
    assert values(jax.jit(lambda x: product(BASE, x))(x)) == (BASE * BASE).tolist()
    scanned = jax.lax.scan(lambda carry, _: (scale(carry), None), x, length=3)[0]
    assert values(scanned) == (8 * BASE).tolist()
    with pytest.raises(BufferError, match="jax_enable_x64"):
        interop.op(out=lambda x: (x.shape, "float64"))(lambda *_: None)(x)


def test_wrap_can_write_the_output_of_a_buffer_callback(jax_array):
    import jax
    from jax.experimental.buffer_callback import buffer_callback

    def callback(context, out, x):
        stream = context.stream if out.__dlpack_device__()[0] == 2 else None
        source = interop.wrap(x, stream=stream)
        assert source.readonly
        interop.wrap(out, stream=stream).copy_from(source, stream=stream)

    result = buffer_callback(callback, jax.ShapeDtypeStruct(BASE.shape, BASE.dtype))(
        jax_array(BASE)
    )
    assert values(result) == BASE.tolist()


@pytest.mark.parametrize(
    "views",
    [
        lambda m: (m, m.T),
        lambda m: (m.T, m),
        lambda m: (m.T, m[::-1]),
        lambda m: (m[:, ::2], m[:, 1::2]),
    ],
)
def test_overlapping_inputs_of_an_op_with_no_outputs(tensor, views):
    theirs = numpy.arange(16.0).reshape(4, 4)
    add_into(*views(interop.wrap(ours := tensor(theirs))))
    total, other = views(theirs)
    total += other
    assert ours.tolist() == theirs.tolist()


def test_a_keyword_that_torch_cannot_trace(tensor):
    with pytest.raises(TypeError, match=r"cannot trace the keyword gain=\{\}"):
        scale.torch_op(tensor(BASE), gain={})
