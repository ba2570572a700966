"""Element types. The expected codes are those of dlpack.h."""

import ml_dtypes
import numpy as np
import pytest
from support.dlpack import Consumer

import interop

HOST = interop.HostMemoryResource()
CODES = {
    "bool": (6, 8),
    **{f"int{bits}": (0, bits) for bits in (4, 8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits) for bits in (4, 8, 16, 32, 64)},
    **{f"float{bits}": (2, bits) for bits in (16, 32, 64)},
    **{f"complex{bits}": (5, bits) for bits in (32, 64, 128)},
    "bfloat16": (4, 16),
    "bcomplex32": (18, 32),
    "float8_e3m4": (7, 8),
    "float8_e4m3": (8, 8),
    "float8_e4m3b11fnuz": (9, 8),
    "float8_e4m3fn": (10, 8),
    "float8_e4m3fnuz": (11, 8),
    "float8_e5m2": (12, 8),
    "float8_e5m2fnuz": (13, 8),
    "float8_e8m0fnu": (14, 8),
    "float6_e2m3fn": (15, 6),
    "float6_e3m2fn": (16, 6),
    "float4_e2m1fn": (17, 4),
}


@pytest.mark.parametrize("name", CODES)
def test_dlpack_both_ways(name):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    buffer = interop.empty(3, name, mr=HOST)
    buffer.fill(1)
    consumer = Consumer(buffer.__dlpack__(max_version=(1, 4)))
    assert (consumer.tensor.code, consumer.tensor.bits) == CODES[name]
    assert consumer.managed.flags == (4 if CODES[name][1] < 8 else 0)
    consumer.delete()
    back = interop.wrap(buffer.__dlpack__(max_version=(1, 4))).to_numpy()
    assert back.dtype == dtype and back.tobytes() == np.ones(3, dtype).tobytes()


@pytest.mark.parametrize("dtype", [[("a", "i1"), ("b", "f8")], "datetime64[s]", "S5", "longdouble"])
def test_types_beyond_dlpack_are_wrapped_but_not_exported(dtype):
    source = np.ones(3, dtype)
    buffer = interop.wrap(source)
    np.testing.assert_array_equal(buffer.to_numpy(), source, strict=True)
    with pytest.raises(BufferError, match="DLPack cannot express dtype"):
        buffer.__dlpack__()


def test_a_legacy_capsule_has_no_padded_types():
    with pytest.raises(BufferError, match="max_version"):
        interop.empty(2, "float4_e2m1fn", mr=HOST).__dlpack__()


@pytest.mark.parametrize("spec", ["float32", "f4", "<f4", np.float32, np.dtype("f4")])
def test_spellings(spec):
    assert interop.empty(1, spec, mr=HOST).dtype == np.float32


@pytest.mark.parametrize(
    ("spec", "error", "cause"),
    [
        ("float33", TypeError, "not a data type"),
        ("finfo", TypeError, "not a data type"),
        (None, TypeError, "not None"),
        (object, TypeError, "Python objects"),
        (">f4", ValueError, "byte order"),
        ("S", ValueError, "fixed size"),
        ("(2,)f4", ValueError, "one element"),
    ],
)
def test_a_bad_dtype_names_the_cause(spec, error, cause):
    with pytest.raises(error, match=cause):
        interop.empty(1, spec, mr=HOST)


def test_renaming_a_records_fields_reaches_no_buffer():
    def record():
        return np.dtype([("left", "i4"), ("inner", [("x", "f4"), ("y", "f4")], 2)])

    source = np.zeros(2, record())
    first, second = interop.wrap(source), interop.wrap(np.zeros(2, record()))
    for dtype in (source.dtype, first.dtype, first.to_numpy().dtype):
        dtype["inner"].base.names = "u", "v"
        dtype.names = "a", "b"
    assert first.dtype == second.dtype == interop.wrap(np.zeros(1, record())).dtype == record()
    assert interop.wrap(source).dtype.names == ("a", "b")


def test_a_dtypes_metadata_is_not_kept():
    tagged = np.dtype("S123", metadata={"secret": 1})
    assert not interop.wrap(np.zeros(1, tagged)).dtype.metadata
