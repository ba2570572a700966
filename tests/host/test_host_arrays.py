"""Ordinary host objects, into a Buffer and out of one."""

import gc
import weakref

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from support.layouts import LAYOUTS, base

import interop

PIXELS = np.arange(72, dtype="uint8").reshape(4, 6, 3)


class Interface:
    def __init__(self, array, **changes):
        self.array, self.__array_interface__ = array, array.__array_interface__ | changes


class Method:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


class OldMethod(Method):
    def __array__(self):
        return self.array


class Careless(Method):
    def __array__(self, dtype=None, copy=None):
        return self.array.copy()


class Honest(Method):
    def __array__(self, dtype=None, copy=None):
        if copy is False:
            raise ValueError("a copy is needed")
        return self.array.copy()


SHOW = [
    Interface,
    lambda a: Interface(a, data=a),
    Method,
    OldMethod,
    lambda a: pd.Series(a, copy=False),
]
COPY = {
    "image": lambda: Image.fromarray(PIXELS),
    "mixed frame": lambda: pd.DataFrame({"a": [1, 2], "b": [0.5, 1.5]}),
    "careless": lambda: Careless(base()),
    "honest": lambda: Honest(base()),
}
OTHERS = {
    "Fortran order": lambda: np.asfortranarray(base()),
    "a frame's values": lambda: pd.DataFrame({"a": [1.0, 2, 3], "b": [4.0, 5, 6]}).values,
    "flipped channels": lambda: PIXELS[..., ::-1],
    "big-endian": lambda: np.arange(4, dtype=">f4"),
    "big-endian, in a memoryview": lambda: memoryview(np.arange(4, dtype=">i2")),
    "big-endian, by interface": lambda: Interface(np.arange(4, dtype=">i8")),
    "a record of both orders": lambda: np.array([(1, 2)], ">i4,<i4"),
    "series": lambda: pd.Series([1.0, 2.0]),
}


@pytest.mark.parametrize("show", SHOW)
def test_what_shows_its_memory_is_wrapped(show):
    array = np.arange(5.0)
    buffer, alive = interop.wrap(show(array)), weakref.ref(array)
    assert buffer.handle == array.ctypes.data
    del array
    gc.collect()
    assert alive() is not None and buffer.to_numpy().tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("kind", COPY)
def test_what_gives_out_copies_is_not(kind):
    with pytest.raises(BufferError, match="only copies.*copy_from") as caught:
        interop.wrap(COPY[kind]())
    assert isinstance(caught.value, TypeError)


@pytest.mark.parametrize("mr", [interop.HostMemoryResource, interop.DeviceMemoryResource])
@pytest.mark.parametrize("kind", COPY | OTHERS)
def test_copy_from_takes_them_all(kind, mr):
    source = (COPY | OTHERS)[kind]()
    expected = np.asarray(source)
    buffer = interop.empty(expected.shape, expected.dtype.newbyteorder("="), mr=mr())
    buffer.copy_from(source)
    assert np.array(buffer).tolist() == expected.tolist()


def test_copy_to_the_other_byte_order():
    target = np.zeros((4, 3, 2), ">f4").T
    interop.wrap(base()).copy_to(target)
    assert target.tolist() == base().tolist()


def test_a_mask_is_never_lost():
    class Derived(np.ma.MaskedArray):
        pass

    masked, buffer = Derived([1.0, 2.0], mask=[0, 1]), interop.wrap(np.zeros(2))
    for source in (
        masked,
        masked.astype(">f8"),
        Method(masked),
        Interface(masked.data, mask=masked),
    ):
        for take in (interop.wrap, buffer.copy_from, buffer.copy_to):
            with pytest.raises(BufferError, match="mask"):
                take(source)


@pytest.mark.parametrize("cut", [lambda a: a, lambda a: a[::-1, :, ::-1], lambda a: a[..., 0].T])
def test_pillow_takes_a_host_buffer(cut):
    image = Image.fromarray(cut(interop.wrap(PIXELS)))
    np.testing.assert_array_equal(np.asarray(image), cut(PIXELS))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_numpy_shares_a_host_buffer_past_close(layout):
    expected = LAYOUTS[layout](base())
    with interop.wrap(expected) as buffer:
        array = np.asarray(buffer)
        assert buffer.tobytes() == expected.tobytes()
    assert array.flags.writeable == expected.flags.writeable
    assert not array.size or (array.ctypes.data, array.strides) == (
        expected.ctypes.data,
        expected.strides,
    )
    mr = interop.TrackingResource(interop.HostMemoryResource())
    with mr.allocate(8) as buffer:
        array = np.asarray(buffer)
    assert mr.live_bytes == 8
    del array
    assert mr.live_bytes == 0
