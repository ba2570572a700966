"""The DLPack protocol, seen from a bare consumer and a bare producer."""

import numpy as np
import pytest
from support.dlpack import Consumer, Producer, name_of
from support.layouts import base

import interop


@pytest.mark.parametrize(
    ("max_version", "name"),
    [(None, b"dltensor"), ((0, 8), b"dltensor")]
    + [(version, b"dltensor_versioned") for version in ((1, 0), (1, 4), (2, 0))],
)
def test_max_version_chooses_the_struct(max_version, name):
    assert name_of(interop.wrap(base()).__dlpack__(max_version=max_version)) == name


def test_the_exported_fields():
    source = base()[1, :, 1::2]
    consumer = Consumer(interop.wrap(source).__dlpack__(max_version=(1, 0)))
    tensor = consumer.tensor
    assert (consumer.managed.major, consumer.managed.flags) == (1, 0)
    assert (tensor.data, tensor.byte_offset) == (source.ctypes.data, 0)
    assert (tensor.device_type, tensor.device_id) == (1, 0)
    assert (consumer.shape, consumer.strides) == ([3, 2], [4, 2])
    consumer.delete()


def test_an_empty_export_has_no_pointer():
    consumer = Consumer(interop.wrap(base()[:0]).__dlpack__())
    assert consumer.data is None
    consumer.delete()


def test_read_only_needs_the_versioned_struct():
    buffer = interop.wrap(base()).view(readonly=True)
    assert interop.wrap(buffer.__dlpack__(max_version=(1, 0))).readonly
    with pytest.raises(BufferError, match="read-only"):
        buffer.__dlpack__()


@pytest.mark.parametrize("copy", [None, False, True])
def test_copy(copy):
    source = base()[:, ::-1, ::2]
    buffer = interop.wrap(source).view(readonly=True)
    consumer = Consumer(buffer.__dlpack__(max_version=(1, 0), copy=copy))
    assert consumer.managed.flags == (2 if copy else 1)
    consumer.delete()
    result = np.from_dlpack(buffer, copy=copy, device="cpu")
    np.testing.assert_array_equal(result, source)
    assert np.shares_memory(result, source) == (not copy)


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"stream": 1}, ValueError, "no stream"),
        ({"stream": 0}, ValueError, "forbids"),
        ({"max_version": 1}, ValueError, "max_version"),
        ({"dl_device": (4, 0)}, BufferError, r"device \(4, 0\)"),
        ({"dl_device": (2, 0), "copy": False}, BufferError, "copy=False"),
    ],
)
def test_bad_export_arguments(arguments, error, cause):
    with pytest.raises(error, match=cause):
        interop.wrap(base()).__dlpack__(**arguments)


def test_strides_must_be_whole_elements():
    with pytest.raises(BufferError, match="whole elements"):
        interop.wrap(base()).view(shape=3, strides=6).__dlpack__()


@pytest.mark.parametrize("legacy", [False, True])
def test_import_owes_one_deleter_call(legacy):
    producer = Producer(base(), (2, 3), legacy=legacy, byte_offset=8)
    capsule = producer.capsule()
    array = interop.wrap(capsule).to_numpy()
    assert name_of(capsule).startswith(b"used_")
    assert array.tolist() == [[2, 3, 4], [5, 6, 7]]
    with pytest.raises(ValueError, match="already been used"):
        interop.wrap(capsule)
    del capsule
    assert producer.deleted == 0
    del array
    assert producer.deleted == 1


def test_a_producer_from_before_version_1():
    class Old:
        def __dlpack__(self, stream=None):
            return base().__dlpack__()

        def __dlpack_device__(self):
            return 1, 0

    np.testing.assert_array_equal(interop.wrap(Old()).to_numpy(), base())


@pytest.mark.parametrize(
    ("fields", "error", "cause"),
    [
        ({"major": 2}, BufferError, "major version 2"),
        ({"ndim": -1}, ValueError, "-1 dimensions"),
        ({"ndim": 2**30}, ValueError, "limit is 64"),
        ({"shape": None, "ndim": 1}, ValueError, "no shape"),
        ({"shape": (-4,)}, ValueError, "negative"),
        ({"shape": (2**40, 2**40)}, ValueError, "overflows"),
        ({"strides": (2**62,)}, ValueError, "overflows"),
        ({"strides": (2**60,)}, ValueError, "overflows"),
        ({"strides": (-(2**55),)}, ValueError, "overflows the address space"),
        ({"byte_offset": 2**64 - 1}, ValueError, "byte_offset"),
        ({"data": None}, ValueError, "null"),
        ({"code": 99}, BufferError, "code 99"),
        ({"lanes": 4}, BufferError, "4 lanes"),
        ({"code": 17, "bits": 4}, BufferError, "packed"),
        ({"device_type": 10}, BufferError, "device type 10"),
        ({"device_type": 2}, ValueError, "host pointer"),
    ],
)
def test_a_malformed_capsule_is_left_to_its_own_destructor(fields, error, cause):
    producer = Producer(base(), **({"shape": (4,)} | fields))
    capsule = producer.capsule()
    with pytest.raises(error, match=cause):
        interop.wrap(capsule)
    assert (name_of(capsule), producer.deleted) == (b"dltensor_versioned", 0)
    del capsule
    assert producer.deleted == 1


def test_other_capsules_are_refused():
    import datetime

    with pytest.raises(ValueError, match="not a DLPack tensor"):
        interop.wrap(datetime.datetime_CAPI)
