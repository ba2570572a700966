"""Ops that run on the host, and with CuPy on a GPU."""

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
