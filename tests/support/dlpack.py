"""DLPack from ctypes: a consumer that reads capsules, and a producer that can lie."""

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64
from ctypes import c_void_p as address

Deleter = ctypes.CFUNCTYPE(None, address)  # called without the GIL


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", address),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class Legacy(ctypes.Structure):
    _fields_ = (("tensor", Tensor), ("context", address), ("deleter", Deleter))


class Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("context", address),
        ("deleter", Deleter),
        ("flags", c_uint64),
        ("tensor", Tensor),
    )


def _api(name, result, *arguments):
    return ctypes.PYFUNCTYPE(result, *arguments)((f"PyCapsule_{name}", ctypes.pythonapi))


name_of = _api("GetName", c_char_p, ctypes.py_object)
_pointer_of = _api("GetPointer", address, ctypes.py_object, c_char_p)
_rename = _api("SetName", ctypes.c_int, ctypes.py_object, c_char_p)
_new = _api("New", ctypes.py_object, address, c_char_p, Deleter)
_dying_name = _api("GetName", c_char_p, address)
_USED = {b"dltensor": b"used_dltensor", b"dltensor_versioned": b"used_dltensor_versioned"}


class Consumer:
    """Takes a capsule as the protocol says, and owes one call of delete()."""

    def __init__(self, capsule):
        name = name_of(capsule)
        self.address = _pointer_of(capsule, name)
        self.managed = (Legacy if name == b"dltensor" else Versioned).from_address(self.address)
        self.tensor = tensor = self.managed.tensor
        self.data = tensor.data
        self.shape, self.strides = tensor.shape[: tensor.ndim], tensor.strides[: tensor.ndim]
        _rename(capsule, _USED[name])

    def delete(self):
        self.managed.deleter(self.address)


class Producer:
    """Describes `array` as float32, with any field overridden, and counts its deleter's calls."""

    def __init__(self, array, shape, strides=None, *, legacy=False, major=1, flags=0, **fields):
        self.deleted = 0
        self._array = array
        self._name = b"dltensor" if legacy else b"dltensor_versioned"
        self._managed = Legacy() if legacy else Versioned(major=major, minor=9, flags=flags)
        self._managed.deleter = Deleter(self._delete)
        self._destructor = Deleter(self._destroy_capsule)
        defaults = {"data": array.ctypes.data, "device_type": 1, "code": 2, "bits": 32, "lanes": 1}
        defaults["ndim"] = len(shape or ())
        for name, values in (("shape", shape), ("strides", strides)):
            if values is not None:
                defaults[name] = (c_int64 * len(values))(*values)
        for name, value in (defaults | fields).items():
            setattr(self._managed.tensor, name, value)

    def _delete(self, _managed):
        self.deleted += 1

    def _destroy_capsule(self, capsule):
        if _dying_name(capsule) == self._name:
            self._delete(None)

    def capsule(self):
        return _new(ctypes.addressof(self._managed), self._name, self._destructor)
