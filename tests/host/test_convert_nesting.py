"""The containers that convert() looks into."""

import collections
import dataclasses
import functools
import logging
import os
import random
import types

import numpy
import pytest
from support.mappings import TensorClass, TensorDict, Wrapper

import interop

ARRAY = numpy.arange(3)
Pair = collections.namedtuple("Pair", "x y")


def convert(data):
    return interop.convert(data, "interop")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: object
    twice: int = dataclasses.field(init=False, default=2)


class Encoding(collections.UserDict):
    def __init__(self, data, offsets):
        super().__init__(data)
        self.offsets = offsets


class FrozenDict(dict):
    def __setitem__(self, key, value):
        raise TypeError("it is frozen")


class Rows(list):
    pass


@pytest.mark.parametrize(
    "container",
    [
        {"x": ARRAY},
        collections.OrderedDict(x=ARRAY),
        collections.defaultdict(list, x=ARRAY),
        types.MappingProxyType({"x": ARRAY}),
        Encoding({"x": ARRAY}, [1]),
        Wrapper({"x": ARRAY}),
        FrozenDict(x=ARRAY),
        [ARRAY],
        Rows([ARRAY]),
        (ARRAY,),
        os.terminal_size((ARRAY, 1)),
        Pair(ARRAY, "text"),
        Frozen(ARRAY),
    ],
    ids=lambda each: type(each).__name__,
)
def test_a_container_keeps_its_type_and_the_original_is_untouched(container):
    def first(each):
        is_mapping = isinstance(each, collections.abc.Mapping)
        return each.x if isinstance(each, Frozen) else each["x" if is_mapping else 0]

    (result,) = convert([container])
    assert type(result) is type(container) and first(container) is ARRAY
    assert first(result).handle == ARRAY.ctypes.data
    for name in ("offsets", "default_factory", "twice", "y"):
        assert getattr(result, name, None) == getattr(container, name, None)


def test_an_npz_file_becomes_a_dict(tmp_path):
    numpy.savez(tmp_path / "saved.npz", x=ARRAY)
    with numpy.load(tmp_path / "saved.npz") as saved:
        result = convert(saved)
    assert type(result) is dict and result["x"].to_numpy().tolist() == ARRAY.tolist()


@pytest.mark.parametrize("is_class", [False, True])
def test_a_tensor_dict_keeps_its_batch_size_or_becomes_a_dict(is_class):
    batch = TensorDict({"x": ARRAY}, 3, "cpu")
    given = TensorClass.from_tensordict(batch) if is_class else batch
    result = interop.convert(given, "numpy", dtype="int8")
    inner = result.batch if is_class else result
    assert (type(result), inner.batch_size, inner.device) == (type(given), 3, None)
    assert inner["x"].dtype == "int8" and batch["x"] is ARRAY and batch.device == "cpu"
    assert type(other := convert(given)) is dict and other["x"].handle == ARRAY.ctypes.data


def test_a_packed_sequence_keeps_its_batch_sizes():
    torch = pytest.importorskip("torch")
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(2, 4), torch.ones(1, 4)])
    result = interop.convert(packed, "torch", dtype="float64")
    assert result.batch_sizes is packed.batch_sizes
    assert torch.nn.GRU(4, 1).double()(result)[0].data.shape == (3, 1)


@pytest.mark.parametrize(
    "value",
    [None, 1.5, "a", b"a", bytearray(1), numpy.float32(1), numpy.ndarray, Frozen, {1}, (1, (2,))],
)
def test_anything_else_passes_through(value):
    assert convert(value) is value and convert({"it": value})["it"] is value


def test_what_is_there_twice_is_converted_once():
    data = [ARRAY]
    for _ in range(60):
        data = [data, data]
    result = convert(data)
    assert result[0] is result[1] and result is not data


def test_a_container_that_holds_itself_is_refused_before_any_work():
    data = {"first": numpy.array([None]), "rows": [Pair(1, [])]}
    data["rows"][0].y.append(data)
    with pytest.raises(ValueError, match=r'data\["rows"\]\[0\]\.y\[0\]: it holds itself'):
        convert(data)


def test_the_limit_of_nesting():
    data = ARRAY
    for _ in range(100):
        data = [data]
    assert convert(data)
    with pytest.raises(ValueError, match="nested over 100 deep"):
        convert([data])


class Plain:
    def __init__(self, x):
        self.x = x


class Slotted:
    __slots__ = ("__hidden", "unset", "x")

    def __init__(self, x):
        self.x = self.__hidden = x


class Result(tuple):
    """As SciPy's."""

    def __new__(cls, x, y, *, extra):
        (made := super().__new__(cls, (x, y))).x = extra
        return made


class OwnAttributes(dict):
    def __init__(self, x):
        super().__init__(x=x)
        self.__dict__ = self


@dataclasses.dataclass
class Cached:
    given: object

    @functools.cached_property
    def x(self):
        return self.given


def cached(array):
    made = Cached(array)
    assert made.x is array
    return made


def annotated(container):
    container.x = ARRAY
    return container


@pytest.mark.parametrize(
    "holder",
    [
        Plain(ARRAY),
        Slotted(ARRAY),
        Result(1, 2, extra=ARRAY),
        OwnAttributes(ARRAY),
        cached(ARRAY),
        types.SimpleNamespace(x=ARRAY),
        annotated(Rows()),
        annotated(collections.OrderedDict()),
        annotated(collections.UserList()),
        annotated(Encoding({}, 1)),
    ],
    ids=lambda each: type(each).__name__,
)
def test_attributes_are_converted(holder):
    result = convert(Plain([Plain(holder)])).x[0].x
    assert type(result) is type(holder) and holder.x is ARRAY
    assert result.x.handle == ARRAY.ctypes.data
    assert (vars(result) is result) if isinstance(holder, OwnAttributes) else result is not holder


def test_deques_and_user_lists():
    ring, rows = convert((collections.deque([ARRAY], 3), collections.UserList([ARRAY])))
    assert ring.maxlen == 3 and ring[0] is rows[0] and rows[0].handle == ARRAY.ctypes.data


def test_attrs_classes():
    attrs = pytest.importorskip("attrs")
    batch = attrs.make_class("Batch", ["x"], slots=True, frozen=True)(ARRAY)
    assert convert(batch).x.handle == ARRAY.ctypes.data


@pytest.mark.parametrize("library", ["jax.tree_util", "torch.utils._pytree"])
def test_a_registered_pytree_is_opened_as_it_says(library):
    class Node:
        def __init__(self, x, static):
            self.x, self.static = x, static

    register = pytest.importorskip(library).register_pytree_node
    if "jax" in library:
        register(Node, lambda it: ([it.x], id(it.static)), lambda _, parts: Node(*parts, ARRAY))
    else:
        register(Node, lambda it: ([it.x], None), lambda parts, _: Node(*parts, ARRAY))
    result = convert(Node({"b": ARRAY, "a": 1}, ARRAY))
    assert list(result.x) == ["b", "a"] and result.x["b"].size == 3 and result.static is ARRAY


def test_flax_state():
    nnx = pytest.importorskip("flax.nnx")
    state = nnx.state(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    result = interop.convert(state, "numpy")
    assert type(result) is nnx.State and type(result["kernel"].get_value()) is numpy.ndarray


def test_objects_with_no_arrays_pass_through_whatever_they_refer_to():
    ring = Plain(None)
    ring.x = ring
    for value in (ring, logging.getLogger(), numpy.random.default_rng(), Plain(numpy), Plain(len)):
        assert convert([value])[0] is value


def test_an_object_that_cannot_be_made_again_is_refused():
    class Owner(Plain):
        def __del__(self):
            pass

    with pytest.raises(TypeError, match="arrays in a Owner: it has a finalizer"):
        convert([Owner(ARRAY)])
    with pytest.raises(TypeError, match="arrays in a Native: it is partly native"):
        convert([annotated(type("Native", (random.Random,), {})())])


def test_an_object_with_a_to_method_moves_itself():
    torch = pytest.importorskip("torch")

    class Batch(Plain):
        def to(self, device):
            self.device = device

    batch = Batch(torch.ones(2))
    moved = interop.convert([batch], "torch", device="cpu", dtype="float64")[0]
    assert (moved.device.type, moved.x.dtype) == ("cpu", torch.float64)
    assert interop.convert(batch, "torch", device="cpu").x is batch.x
    assert not hasattr(batch, "device") and interop.convert(batch, "torch") is batch
    assert convert(batch).x.handle == batch.x.data_ptr()
    opaque = Batch(None)
    opaque.device = "somewhere"
    assert interop.convert(opaque, "torch", device="cpu").device.type == "cpu"
    with pytest.raises(TypeError, match="does not show its arrays"):
        convert(opaque)
