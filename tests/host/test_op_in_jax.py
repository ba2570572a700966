"""Ops under JAX's transforms, beside the same function written natively."""

import numpy
import pytest
from support import process
from support.ops import counting, like, product

import interop

jax = pytest.importorskip("jax")
X = numpy.float32([[1, 2, 3], [4, 5, 6]])


def transforms():
    def total(f):
        return lambda x: f(x).sum()

    def scanned(f):
        return lambda x: jax.lax.scan(lambda carry, row: (carry + f(row), None), x[0], x)[0]

    return {
        "jvp": lambda f, x: jax.jvp(f, (x,), (x + 1,))[1],
        "linearize": lambda f, x: jax.linearize(f, x)[1](x),
        "vmap": lambda f, x: jax.vmap(f, 1)(x),
        "jacrev": lambda f, x: jax.jacrev(f)(x),
        "hessian": lambda f, x: jax.hessian(total(f))(x),
        "checkpoint": lambda f, x: jax.grad(total(jax.checkpoint(f)))(x),
        "scan": lambda f, x: jax.grad(total(scanned(f)))(x),
        "cond": lambda f, x: jax.grad(lambda y: jax.lax.cond(y[0, 0] > 0, f, abs, y).sum())(x),
        "while": lambda f, x: jax.lax.while_loop(lambda y: y[0, 0] < 5, f, x),
    }


@pytest.mark.parametrize("name", transforms())
def test_jaxs_transforms(name):
    transform = transforms()[name]
    with jax.default_device(jax.devices("cpu")[0]):
        x = jax.numpy.asarray(X)
        ours = transform(lambda x: product(x, x * x) + x, x)
        numpy.testing.assert_allclose(ours, transform(lambda x: x * (x * x) + x, x), 1e-6)


@pytest.mark.children
def test_shard_map_on_two_devices():
    program = """
        import jax, jax.numpy as jnp, numpy
        from jax.sharding import Mesh, PartitionSpec as P
        from support.ops import product, scale
        mesh = Mesh(numpy.array(jax.devices()), ("i",))
        x, w = jnp.arange(1.0, 5), jnp.array([1.0, 10, 100, 1000])

        def scanned(times, x, w):
            return jax.lax.scan(lambda carry, _: (times(carry, w), None), x, length=2)[0]

        cases = [
            (lambda times, x, w: times(x, x) * w, w, P("i")),
            (lambda times, x, w: times(w, x), w[:2], P()),
            (lambda times, x, w: times(w, w) * x, w[:2], P()),
            (lambda times, x, w: jax.vmap(times)(x, w) * w, w, P("i")),
            (scanned, w, P("i")),
        ]
        for case, weight, spec in cases:
            results = []
            for times in (product, jnp.multiply):
                specs = {"in_specs": (P("i"), spec), "out_specs": P("i")}
                mapped = jax.shard_map(lambda x, w: case(times, x, w), mesh=mesh, **specs)
                gradient = jax.grad(lambda x, w: mapped(x, w).sum(), (0, 1))
                pushed = jax.jvp(mapped, (x, weight), (x, weight))
                results.append([*gradient(x, weight), *jax.jit(gradient)(x, weight), *pushed])
            for ours, theirs in zip(*results):
                numpy.testing.assert_allclose(ours, theirs)
    """
    process.run(program, gpu=False, quiet=False, JAX_NUM_CPU_DEVICES="2", JAX_PLATFORMS="cpu")


def test_the_calls_of_an_impure_op_are_not_merged():
    noise = counting()
    x = jax.device_put(numpy.float32(1), jax.devices("cpu")[0])
    assert abs(jax.jit(lambda x: noise(x) - noise(x))(x)) == 1
    value, gradient = jax.jit(jax.value_and_grad(lambda x: noise(x) - noise(x) + noise(x)))(x)
    assert value and gradient == 1


@pytest.mark.parametrize("dtype", ["float4_e2m1fn", "int4"])
def test_jaxs_packed_types_are_refused(dtype):
    with pytest.raises(BufferError, match=f"JAX packs {dtype}"):
        interop.op(out=like)(lambda *_: None)(jax.numpy.zeros(8, dtype))
    with pytest.raises(BufferError, match=f"JAX packs {dtype}"):
        interop.op(out=lambda x: (8, dtype))(lambda *_: None)(jax.numpy.zeros(8))


@pytest.mark.parametrize("is_pure", [False, True])
def test_only_a_pure_op_is_hoisted_or_repeated_for_a_gradient(is_pure):
    calls = []

    @interop.op(out=lambda x: (x.shape, x.dtype), pure=is_pure)
    def counted(_, out, x):
        calls.append(1)
        out.copy_from(x)

    counted.gradient(lambda upstream, x: upstream)

    def scanned(x):
        return jax.lax.scan(lambda total, _: (total * counted(x), None), x, length=3)[0]

    for function, count in [
        (scanned, 1 if is_pure else 3),
        (jax.checkpoint(lambda x: jax.numpy.sin(counted(x))), 2 if is_pure else 1),
    ]:
        calls.clear()
        jax.block_until_ready(jax.value_and_grad(function)(jax.numpy.ones(())))
        assert len(calls) == count
