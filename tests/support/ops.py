"""Ops that run on the host, and with CuPy on a GPU."""

import itertools

import numpy

import interop


def arrays(stream, *buffers):
    return [buffer.to_numpy() if stream is None else buffer.to_cupy() for buffer in buffers]


def like(x, *_):
    return x.shape, x.dtype


@interop.op(out=like)
def scale(stream, out, x, *, gain=2.0):
    """Multiplies."""
    assert x.is_c_contiguous and x.readonly and not out.readonly
    out, x = arrays(stream, out, x)
    return numpy.multiply(x, x.dtype.type(gain), out=out)


@scale.gradient
def _(upstream, x, *, gain):
    return scale(upstream, gain=gain)


@interop.op(out=like)
def product(stream, out, x, y):
    numpy.multiply(*arrays(stream, x, y, out))


@product.gradient
def _(upstream, x, y):
    return product(upstream, y.conj()), product(upstream, x.conj())


@interop.op(out=lambda x, *, axes: [(x.shape, x.dtype), (x.shape[: -len(axes)], "int32")])
def double_and_count(stream, doubled, count, x, *, axes):
    doubled, count, x = arrays(stream, doubled, count, x)
    doubled[...], count[...] = 2 * x, (x > 2).sum(axes)


@double_and_count.gradient
def _(doubled, count, x):
    assert count is None
    return 2 * doubled


@interop.op(out=lambda *_: [])
def add_into(stream, total, x):
    total, x = arrays(stream, total, x)
    total += x


@interop.op(out=like, writes=["state"])
def swap(stream, out, x, state):
    out.copy_from(state)
    state.copy_from(x)


@interop.op(out=like)
def no_rule(stream, out, x):
    out.copy_from(x)


def counting():
    """An op whose every call gives the next number."""
    counter = itertools.count()
    op = interop.op(out=like)(lambda _, out, x: out.fill(next(counter)))
    op.gradient(lambda upstream, x: upstream)
    return op


@interop.op(out=like, order="K", batched=True)
def relu(stream, out, x):
    assert out.strides == x.strides or 1 in x.shape
    out, x = arrays(stream, out, x)
    numpy.maximum(x, 0, out=out)


@interop.op(out=like, order="K", batched=True)
def relu_back(stream, out, result, upstream):
    out, result, upstream = arrays(stream, out, result, upstream)
    numpy.multiply(upstream, result > 0, out=out)


@relu.gradient(needs="out")
def _(upstream, out):
    return relu_back(out, upstream)


@relu_back.gradient(needs="result")
def _(upstream, result):
    return None, relu_back(result, upstream)


@interop.op(out=lambda terms, *_: like(terms[0]))
def weighted_sum(stream, out, terms, weight, bias=None):
    out, weight = arrays(stream, out, weight)
    out[...] = weight * sum(arrays(stream, *terms))
    if bias is not None:
        out += arrays(stream, bias)[0]


@weighted_sum.gradient
def _(upstream, terms, weight, bias=None):
    return [upstream * weight] * len(terms), (upstream * sum(terms)).sum(), upstream


BASE = numpy.arange(24, dtype="float32").reshape(4, 6)


def values(array):
    return numpy.array(interop.wrap(array.detach() if hasattr(array, "detach") else array)).tolist()


def is_jax(array):
    return type(array).__module__.startswith("jax")
