"""Ops under torch's transforms, beside the same function written natively."""

import textwrap

import numpy
import pytest
from support import process
from support.ops import add_into, counting, like, product

import interop

torch = pytest.importorskip("torch")
X = numpy.float32([[1, 2, 3], [4, 5, 6]])


def transforms():
    from torch import func
    from torch.autograd import forward_ad, functional
    from torch.utils.checkpoint import checkpoint

    def dual(f, x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x + 1))).tangent

    def backward(f, x):
        f(x := x.clone().requires_grad_()).sum().backward()
        return x.grad

    def total(f):
        return lambda x: f(x).sum()

    traces = {
        "trace": lambda f, x: torch.jit.trace(f, x + 1)(x),
        "trace with grad": lambda f, x: backward(torch.jit.trace(f, (x + 1).requires_grad_()), x),
    }
    return {
        "jvp": lambda f, x: func.jvp(f, (x,), (x + 1,))[1],
        "dual numbers": dual,
        "jvp of jvp": lambda f, x: func.jvp(lambda y: func.jvp(f, (y,), (x,))[1], (x,), (x,))[1],
        "jvp of vmap": lambda f, x: func.jvp(func.vmap(f), (x,), (x,))[1],
        "vmap": lambda f, x: func.vmap(f, 1)(x),
        "grad": lambda f, x: func.grad(total(f))(x),
        "grad of vmap": lambda f, x: func.grad(total(func.vmap(f)))(x),
        "backward through vmap": lambda f, x: backward(func.vmap(f), x),
        "jacrev": lambda f, x: func.jacrev(f)(x),
        "jacfwd": lambda f, x: func.jacfwd(f)(x),
        "hessian": lambda f, x: func.hessian(total(f))(x),
        "jacrev twice": lambda f, x: func.jacrev(func.jacrev(total(f)))(x),
        "grad of jvp": lambda f, x: func.grad(lambda y: func.jvp(f, (y,), (x,))[1].sum())(x),
        "functionalize": lambda f, x: func.functionalize(f)(x),
        "jacobian": functional.jacobian,
        "vectorized jacobian": lambda f, x: functional.jacobian(f, x, vectorize=True),
        "hvp": lambda f, x: functional.hvp(total(f), x, x)[1],
        "checkpoint": lambda f, x: backward(lambda y: checkpoint(f, y, use_reentrant=False), x),
    } | (traces if hasattr(torch.jit, "trace") else {})  # torch 2.16 has none


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("records", [True, False], ids=["with grad", "no_grad"])
@pytest.mark.parametrize("name", transforms())
def test_torchs_transforms(name, records):
    needs_grad = any(word in name for word in ("backward", "checkpoint", "with grad"))
    transform, x = transforms()[name], torch.tensor(X)
    with torch.set_grad_enabled(records or needs_grad):
        if name in ("jvp of jvp", "jvp of vmap", "hessian"):
            with pytest.raises(NotImplementedError, match="op product has forward mode only as"):
                transform(lambda x: product(x, x * x) + x, x)
            return
        ours = transform(lambda x: product(x, x * x) + x, x)
        torch.testing.assert_close(ours, transform(lambda x: x * (x * x) + x, x))


def test_a_keyword_that_requires_grad():
    weigh = interop.op(out=like)(lambda _, out, x, *, weight: out.copy_from(x))
    weight = torch.ones(1, requires_grad=True)
    for given in (weight, [weight]):
        with pytest.raises(TypeError, match="keyword weight of op <lambda> requires grad"):
            weigh(torch.ones(1), weight=given)
    with torch.no_grad():
        assert weigh(torch.ones(1), weight=weight).tolist() == [1]


@pytest.mark.parametrize("needs_grad", [False, True])
def test_torch_does_not_merge_the_calls_of_an_impure_op(needs_grad):
    noise = counting()
    x = torch.ones(1, requires_grad=needs_grad)
    result = torch.compile(lambda x: 2 * noise(x) - noise(x), fullgraph=True)(x)
    assert result.tolist() == [-1]
    if needs_grad:
        result.backward()
        assert x.grad.tolist() == [1]


@pytest.mark.children
def test_inductors_cache_notices_a_changed_out_rule(tmp_path):
    program = """
        import torch, interop
        six = interop.op(out=lambda x: ({}))(lambda _, out, x: out.fill(6))
        print(torch.compile(lambda x: six(x).sum().float() + x)(torch.zeros(())).item())
    """
    results = [
        process.run(
            textwrap.dedent(program).format(rule),
            quiet=False,
            TORCHINDUCTOR_CACHE_DIR=str(tmp_path),
        )
        for rule in ("2, 'float32'", "2, 'int32'", "3, 'int32'")
    ]
    assert list(map(float, results)) == [12, 12, 18]


@pytest.mark.parametrize("how", ["backward", "grad", "jvp", "compiled"])
def test_a_write_that_is_differentiated_raises(how):
    def function(x):
        add_into(total := torch.zeros(2, 3), x)
        return (total * x).sum()

    x = torch.tensor(X)
    with pytest.raises(Exception, match="op add_into is being differentiated"):
        if how == "grad":
            torch.func.grad(function)(x)
        elif how == "jvp":
            torch.func.jvp(function, (x,), (x,))
        elif how == "compiled":
            torch.compile(function, fullgraph=True, backend="aot_eager")(x.requires_grad_())
        else:
            function(x.requires_grad_())


@pytest.mark.filterwarnings("error")
def test_a_write_that_loses_no_gradient_is_silent():
    count = interop.op(out=None)(lambda _, counts, x: counts.fill(x.size))
    x, total = torch.tensor(X, requires_grad=True), torch.zeros(2, 3)
    count(counts := torch.zeros(1, dtype=torch.int32), x)
    add_into(total, x.detach())
    with torch.no_grad():
        add_into(total, x)
    assert counts.item() == 6 and total.equal(2 * x)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["NestedTensor", "MaskedTensor"])
def test_a_kind_of_tensor_that_has_no_rule_is_named(kind):
    x = torch.ones(2, 3)
    if kind == "NestedTensor":
        x = torch.nested.nested_tensor([x, x[:1]], layout=torch.jagged)
    else:
        x = torch.masked.masked_tensor(x, x > 0)
    with pytest.raises((NotImplementedError, TypeError), match=f"product cannot take a {kind}"):
        product(x, x)
