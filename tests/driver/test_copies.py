"""Copies and fills of any layout, against NumPy. The simulated driver runs the kernels' source."""

import itertools
import pickle
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import cuda, process, sim
from support.cuda import Graph, Latch
from support.layouts import LAYOUTS, base, on_gpu
from support.random_layouts import Case, random_cases

import interop

KINDS = ["Host", "Pinned", "Managed", "Device"]
ALL = slice(None)


def resource(kind):
    return getattr(interop, f"{kind}MemoryResource")()


def noise(shape, dtype, seed=0):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.random.default_rng(seed).integers(0, 256, size, "u1").view(dtype).reshape(shape)


def placed(array, kind="Device", shift=0):
    """A copy of the array that starts `shift` bytes into its block."""
    block = interop.empty(array.nbytes + shift, "uint8", mr=resource(kind))
    buffer = block.view(array.dtype, array.shape, offset=shift)
    buffer.copy_from(array)
    return buffer


@st.composite
def shapes(draw):
    """Tiles are planned from 128 KiB up."""
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 4, 5, 8, 17, 32, 33, 64]), max_size=5))
    dtype = np.dtype(draw(st.sampled_from(["u1", "i2", "f4", "f8", "c16", "V3", "V12", "V40"])))
    while np.prod(shape) * dtype.itemsize > 200_000:
        shape.pop()
    if draw(st.booleans()):
        shape.insert(
            draw(st.integers(0, len(shape))), 140_000 // int(np.prod(shape) * dtype.itemsize) + 1
        )
    return tuple(shape), dtype


@st.composite
def cuts(draw, shape, dtype):
    """A way to get an array of this shape out of another."""
    axes, lengths, index = draw(st.permutations(range(len(shape)))), [], []
    spare = 8
    for axis in np.argsort(axes):
        step, before = draw(st.sampled_from([1, 1, 1, -1, 2, -3])), draw(st.sampled_from([0, 0, 1]))
        step = step if (spare := spare // abs(step)) else 1
        last = before + (shape[axis] - 1) * abs(step)
        lengths.append(last + 1)
        backwards = slice(last, before - 1 if before else None, step)
        index.append(slice(before, None, step) if step > 0 else backwards)
    return Case(tuple(lengths), dtype, (*index, ...), tuple(axes))


kinds, shifts = st.sampled_from([*KINDS, *["Device"] * 6]), st.sampled_from([0, 0, 0, 1, 2, 4, 8])


@settings(max_examples=300, deadline=None)
@given(st.data(), shapes(), kinds, kinds, shifts, shifts)
def test_any_layout_to_any_other(data, array, source_kind, target_kind, shift, other_shift):
    to, source = data.draw(cuts(*array)), data.draw(cuts(*array))
    expected, values = noise(to.shape, to.dtype), noise(source.shape, to.dtype, 1)
    target = placed(expected, target_kind, shift)
    to.cut(target).copy_from(source.cut(placed(values, source_kind, other_shift)))
    to.cut(expected)[...] = source.cut(values)
    assert target.tobytes() == expected.tobytes()


@settings(deadline=None)
@given(st.data(), shapes(), kinds, shifts)
def test_any_layout_is_filled(data, array, kind, shift):
    case = data.draw(cuts(*array))
    expected = noise(case.shape, case.dtype)
    target, value = placed(expected, kind, shift), noise((), case.dtype, 1)[()]
    case.cut(target).fill(value)
    case.cut(expected)[...] = value
    assert target.tobytes() == expected.tobytes()


@pytest.mark.parametrize("seed", range(4))
def test_layouts_like_the_benchmarks(seed):
    for case in random_cases(seed, 30, 300_000):
        array = noise(case.shape, case.dtype)
        assert case.cut(placed(array)).copy().tobytes() == case.cut(array).tobytes(), case


@settings(deadline=None)
@given(st.data(), shapes(), kinds, shifts)
def test_a_source_with_any_strides(data, array, kind, shift):
    """Broadcasts, sliding windows, and strides that are not whole elements."""
    shape, dtype = array
    steps = st.sampled_from([0, 1, 3, -5, 64]).map(lambda n: n * dtype.itemsize) | st.integers(
        -70, 70
    )
    strides = [data.draw(steps) for _ in shape]
    reaches = [(n - 1) * step for n, step in zip(shape, strides, strict=True)]
    raw, offset = (
        noise(sum(map(abs, reaches)) + dtype.itemsize, "u1"),
        -sum(min(r, 0) for r in reaches),
    )
    source = placed(raw, kind, shift).view(dtype, shape, strides=strides, offset=offset)
    expected = np.ndarray(shape, dtype, raw, offset, strides)
    assert source.copy(mr=resource("Device")).tobytes() == expected.tobytes()


def test_an_element_longer_than_a_launch_can_carry():
    buffer, value = interop.zeros((40, 8), "V700"), noise((), "V700")[()]
    buffer[:, ::2].fill(value)
    assert buffer.tobytes() == (value.tobytes() + bytes(700)) * 160


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "cut",
    [
        lambda a: (a[1:], a[:-1]),
        lambda a: (a[:-1], a[1:]),
        lambda a: (a, a.T),
        lambda a: (a, a[::-1, ::-1]),
        lambda a: (a, a),
    ],
)
def test_overlap_gives_numpys_result(kind, cut):
    expected = noise((300, 300), "i4")
    buffer = placed(expected, kind)
    interop.Buffer.copy_from(*cut(buffer))
    np.copyto(*cut(expected))
    assert buffer.tobytes() == expected.tobytes()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("source", "target"), list(itertools.product(KINDS, KINDS)))
def test_copy_moves_between_kinds(layout, source, target):
    mr, expected = resource(target), LAYOUTS[layout](base())
    view = on_gpu(base(), LAYOUTS[layout], resource(source))[1].view(readonly=True)
    moved = view.copy(mr=mr)
    assert moved.memory_resource is mr and moved.is_c_contiguous and not moved.readonly
    assert moved.tobytes() == pickle.loads(pickle.dumps(view)).tobytes() == expected.tobytes()


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "empty"])
@pytest.mark.parametrize("order", "CFAK")
def test_order_is_numpys(layout, order):
    expected = LAYOUTS[layout](base()).copy(order)
    made = on_gpu(base(), LAYOUTS[layout])[1].copy(order=order)
    assert (made.strides, made.tobytes()) == (expected.strides, expected.tobytes())


def test_a_copy_stays_with_its_resource_and_stream():
    mr, stream, other = (
        interop.TrackingResource(resource("Device")),
        interop.Stream(),
        interop.Stream(),
    )
    buffer = interop.zeros((3, 4), "int16", stream=stream, mr=mr)
    for made, expected in ((buffer.copy(), stream), (buffer.T.contiguous(stream=other), other)):
        assert made.memory_resource is mr and made.deallocation_stream.handle == expected.handle
        assert made.handle != buffer.handle and made.tobytes() == bytes(24)
    assert buffer[1].contiguous().handle == buffer[1].handle


def test_bad_arguments_leave_nothing_behind():
    buffer, host = interop.empty(4, "int8"), interop.wrap(base())
    with pytest.raises(ValueError, match="order must be"):
        buffer.copy(order="Z")
    with pytest.raises(TypeError, match="MemoryResource"):
        buffer.copy(mr="cpu")
    for call in (host.copy, host.contiguous):
        with pytest.raises(ValueError, match="stream"):
            call(stream=interop.Stream())


@pytest.mark.parametrize("kind", KINDS)
def test_zeros_clears_a_used_block(kind):
    mr = resource(kind)
    interop.empty((5, 7), "f8", mr=mr).fill(3)
    assert interop.zeros((5, 7), "f8", mr=mr).tobytes() == bytes(280)


WAYS = {
    "copy": lambda view, stream: view.copy(stream=stream),
    "contiguous": lambda view, stream: view.contiguous(stream=stream),
    "already contiguous": lambda view, stream: view.T.contiguous(stream=stream),
    "to pinned": lambda view, stream: view.copy(stream=stream, mr=resource("Pinned")),
    "dlpack": lambda view, stream: interop.wrap(
        view.__dlpack__(stream=stream.handle, copy=True), stream=stream
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_copy_follows_the_writer_and_holds_its_source(way):
    writer, copier = interop.Stream(), interop.Stream()
    buffer = interop.zeros((64, 64), "uint8", stream=writer)
    WAYS[way](buffer.T, copier), cuda.sync()
    with Latch(writer):
        cuda.write(writer, buffer.handle, 7)
        seen = cuda.read(copier, (made := WAYS[way](buffer.T, copier)).handle)
    with Latch(copier):
        later = WAYS[way](buffer.T, copier)
        del buffer
        interop.empty((64, 64), "uint8", stream=writer).fill(9)
    cuda.sync()
    assert (seen == 7).all() and made.tobytes() == later.tobytes() == bytes([7]) * 4096


@pytest.mark.parametrize("inward", [True, False])
def test_non_blocking_returns_at_once_and_keeps_the_array(inward):
    stream = interop.Stream()
    pinned, buffer = (
        interop.zeros((64, 64), "uint8", mr=resource("Pinned")),
        interop.zeros((64, 64), "uint8", stream=stream),
    )
    (pinned if inward else buffer).fill(5)
    array = pinned.to_numpy().T
    with Latch(stream):
        (buffer.copy_from if inward else buffer.copy_to)(array, non_blocking=True)
        if inward:
            del array, pinned
            interop.empty((64, 64), "uint8", mr=resource("Pinned")).fill(9)
    buffer.sync()
    assert (buffer if inward else array).tobytes() == bytes([5]) * 4096


@pytest.mark.children
def test_the_first_use_may_be_inside_a_capture():
    program = """
import numpy as np, interop
from support.cuda import Graph, prepare
prepare()
stream = interop.Stream()
source, target = (interop.zeros((300, 300), "int64", stream=stream) for _ in range(2))
source.sync()
with Graph(stream) as graph:
    target.copy_from(source.T)
    target.copy_from(target[::-1])
    target[::2, 0].fill(-7)
for seed in range(2):
    source.copy_from(values := np.random.default_rng(seed).integers(0, 99, (300, 300)))
    graph.replay()
    values.T[::-1][::2, 0] = -7
    assert (np.array(target) == values.T[::-1]).all()
"""
    process.run(program)


def test_a_graph_keeps_the_host_array_that_it_reads():
    stream, array = interop.Stream(), base()
    buffer, alive = interop.zeros((2, 3, 4), "float32", stream=stream), weakref.ref(array)
    with Graph(stream) as graph:
        buffer.copy_from(array)
        with pytest.raises(BufferError, match="pageable"):
            buffer.copy_to(array)
        with pytest.raises(BufferError, match="pageable"):
            buffer.copy_from(np.zeros((4, 6, 8), "float32")[::2, ::2, ::2])
    del array
    assert alive() is not None
    graph.replay()
    assert buffer.tobytes() == base().tobytes()
    graph.destroy()


@pytest.mark.sim
@pytest.mark.parametrize(
    ("shape", "dtype", "cut", "call"),
    [
        ((64, 4096), "f4", lambda b: b[3:], "cuMemcpyAsync"),
        ((512, 512), "f4", lambda b: b.T, "kernel tiled_4"),
        ((256, 256, 3), "u1", lambda b: b.transpose(2, 0, 1), "kernel tiled_1"),
        ((128, 128, 4), "f4", lambda b: b.transpose(1, 0, 2), "kernel tiled_16"),
        ((512, 512, 3), "f4", lambda b: b[..., ::-1], "kernel direct_4"),
        ((64, 4096), "u1", lambda b: b[::-1], "kernel direct_16"),
        ((16, 16), "f8", lambda b: b.T, "kernel direct_8"),
    ],
)
def test_the_plan(shape, dtype, cut, call):
    source = cut(interop.zeros(shape, dtype))
    before = sim.count(call), sim.count("kernel") + sim.count("cuMemcpy")
    source.copy()
    assert (sim.count(call) - 1, sim.count("kernel") + sim.count("cuMemcpy") - 1) == before


@pytest.mark.sim
def test_a_copy_that_reaches_past_2_gib_takes_several_launches():
    block, values = interop.empty(2200 << 20, "uint8"), noise((3, 5, 7), "u1")
    wide = block.view(shape=values.shape, strides=(1099 << 20, 1, 9))
    before = sim.count("kernel")
    wide.copy_from(placed(values))
    assert sim.count("kernel") == before + 2
    assert wide[::-1].copy().tobytes() == values[::-1].tobytes()
    del block, wide
    interop.default_resource().trim()


@pytest.mark.sim
@pytest.mark.parametrize("layout", LAYOUTS)
def test_between_two_gpus(layout):
    near, far = (interop.DeviceMemoryResource(device) for device in (0, 1))
    expected = base()
    whole, view = on_gpu(base(), LAYOUTS[layout], far)
    moved = view.copy(mr=near)
    assert moved.device_id == 0 and moved.tobytes() == LAYOUTS[layout](base()).tobytes()
    view.fill(3, stream=moved.deallocation_stream)
    view.copy_from(moved, stream=moved.deallocation_stream)
    assert whole.tobytes() == expected.tobytes()


def test_pinned_blocks_of_varying_size_share_the_cache():
    mr = resource("Pinned")
    mr.trim()
    sizes = np.random.default_rng(0).integers(1 << 20, 8 << 20, 200).tolist()
    assert len({mr.allocate(size).handle for size in sizes}) <= 3
    mr.trim()
