"""The CUDA Array Interface, both ways."""

import numpy as np
import pytest
from support.resources import Cai

import interop


def memory():
    buffer = interop.empty(96, "uint8")
    buffer.copy_from(np.arange(24, dtype="f4").view("u1"))
    return buffer


def test_export():
    stream = interop.Stream()
    buffer = interop.empty((2, 3), "int16", stream=stream)
    assert buffer.__cuda_array_interface__ == {
        "version": 3,
        "shape": (2, 3),
        "strides": None,
        "typestr": "<i2",
        "descr": [("", "<i2")],
        "data": (buffer.handle, False),
        "stream": stream.handle,
    }
    view = buffer.view(shape=2, strides=-6, offset=6, readonly=True)
    interface = view.__cuda_array_interface__
    assert (interface["strides"], interface["data"]) == ((-6,), (buffer.handle + 6, True))


def test_export_of_an_empty_array_on_the_legacy_stream():
    interface = memory().view(shape=0).__cuda_array_interface__
    assert (interface["data"], interface["stream"]) == ((0, False), 1)


def test_a_type_that_it_cannot_name():
    with pytest.raises(BufferError, match="cannot express bfloat16") as caught:
        _ = interop.empty(2, "bfloat16").__cuda_array_interface__
    assert isinstance(caught.value, AttributeError)


def test_hasattr_says_no_where_it_cannot_describe_the_buffer():
    for buffer in (interop.empty(2, "bfloat16"), memory().view("float32", 2, offset=1)):
        assert not hasattr(buffer, "__cuda_array_interface__")


@pytest.mark.parametrize("align", [False, True])
def test_records_survive_a_round_trip(align):
    buffer = interop.empty(3, np.dtype([("a", "i1"), ("b", "f8")], align=align))
    assert interop.wrap(Cai(buffer, **buffer.__cuda_array_interface__)).dtype == buffer.dtype


@pytest.mark.parametrize("version", range(4))
@pytest.mark.parametrize("stream", [None, 0, 1, 2, np.int64(1)])
def test_import(version, stream):
    source = memory()
    description = {"shape": [np.int64(3), 2], "strides": [32, np.int32(4)], "typestr": "<f4"}
    data = [np.uint64(source.handle + 4), True]
    buffer = interop.wrap(Cai(source, version=version, stream=stream, data=data, **description))
    assert (buffer.readonly, buffer.device_id, buffer.memory_resource) == (True, 0, None)
    assert np.array(buffer).tolist() == [[1, 2], [9, 10], [17, 18]]


def test_import_of_an_empty_array():
    buffer = interop.wrap(Cai(memory(), shape=(0, 3), data=(0, False)))
    assert (buffer.shape, buffer.is_device_accessible) == ((0, 3), True)


@pytest.mark.parametrize("key", ["version", "shape", "typestr", "data"])
def test_a_missing_key(key):
    source = Cai(memory())
    del source.__cuda_array_interface__[key]
    with pytest.raises(ValueError, match=f"missing the key '{key}'"):
        interop.wrap(source)


HOST_ARRAY = np.zeros(96, "u1")


@pytest.mark.parametrize(
    ("overrides", "error", "cause"),
    [
        ({"version": 4}, BufferError, "version 4"),
        ({"mask": object()}, BufferError, "mask"),
        ({"typestr": ">f4"}, ValueError, "byte order"),
        ({"typestr": "what"}, ValueError, "bad typestr"),
        ({"typestr": None}, ValueError, "bad typestr"),
        ({"typestr": "|O"}, TypeError, "Python objects"),
        ({"shape": (2**62, 4)}, ValueError, "overflows"),
        ({"shape": (1,) * 65}, ValueError, "too many dimensions"),
        ({"shape": (-1,)}, ValueError, "negative"),
        ({"shape": (1.5,)}, TypeError, "shape"),
        ({"strides": (1, 1)}, ValueError, "do not match"),
        ({"data": 1234}, ValueError, "pointer, read-only"),
        ({"data": (0, False)}, ValueError, "null"),
        ({"data": (HOST_ARRAY.ctypes.data, False)}, ValueError, "host pointer"),
        ({"stream": -1}, ValueError, "stream must not be negative"),
        ({"stream": 1234}, ValueError, "not a CUDA stream"),
        ({"stream": "default"}, TypeError, "stream"),
    ],
)
def test_a_malformed_interface_names_the_cause(overrides, error, cause):
    with pytest.raises(error, match=cause):
        interop.wrap(Cai(memory(), **overrides))
