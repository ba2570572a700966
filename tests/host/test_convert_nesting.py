"""The containers that convert() looks into."""

import collections
import dataclasses
import os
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
