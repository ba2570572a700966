"""Pickles and copies of host Buffers, and the stored format."""

import contextlib
import copy
import json
import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import sim
from support.layouts import LAYOUTS, base

import interop
from interop import pickling

COPIES = {
    **{f"protocol {n}": lambda b, n=n: pickle.loads(pickle.dumps(b, n)) for n in range(6)},
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
}
RECORD = np.dtype(
    [(("Tag", "tag"), "S3"), ("at", [("x", "f8"), ("y", ml_dtypes.bfloat16)], (2,))], align=True
)


@pytest.mark.parametrize("route", COPIES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, route):
    original = interop.wrap(LAYOUTS[layout](whole := base()))
    loaded = COPIES[route](original)
    whole[:] = -1
    for name in ("shape", "strides", "dtype", "readonly"):
        assert getattr(loaded, name) == getattr(original, name)
    assert np.array_equal(loaded.to_numpy(), LAYOUTS[layout](base()))


def test_overlapping_and_64_dimensions():
    windows = np.lib.stride_tricks.sliding_window_view(np.arange(9), 4)
    for array in (windows, np.arange(6).reshape(2, *[1] * 62, 3)):
        assert np.array_equal(COPIES["protocol 5"](interop.wrap(array)).to_numpy(), array)


@pytest.mark.parametrize(
    "dtype",
    [
        "?",
        "c16",
        "M8[ms]",
        "U3",
        "V5",
        "bfloat16",
        "float8_e5m2",
        "int4",
        "float4_e2m1fn_x2",
        RECORD,
    ],
)
def test_dtypes(dtype):
    original = interop.empty(3, dtype, mr=interop.HostMemoryResource())
    original.view("uint8").fill(1)
    header = json.loads(json.dumps(pickling.describe(original)))
    loaded = pickling.restore(header, pickling.host_bytes(original))
    assert repr(loaded.dtype) == repr(original.dtype) and loaded.dtype == original.dtype
    assert (loaded.view("uint8").to_numpy() == 1).all()


def test_protocol_5_hands_out_the_memory_itself():
    array, frames = np.arange(1 << 16).reshape(256, -1).T, []
    stored = pickle.dumps(interop.wrap(array), 5, buffer_callback=frames.append)
    assert len(stored) < 300 and np.shares_memory(np.asarray(frames[0]), array)
    loaded = pickle.loads(stored, buffers=frames).to_numpy()
    assert (loaded == array).all() and loaded.flags.writeable
    assert not np.shares_memory(loaded, array)


def test_only_the_elements_are_stored():
    table = np.full((100, 1000), ord("s"), np.uint8)
    table[:, 0] = 1
    stored = pickle.dumps(interop.wrap(np.broadcast_to(table[:, 0], (500, 100))))
    assert len(stored) < 400 and b"ssss" not in stored


def test_the_stored_samples_open():
    samples = pickle.loads((sim.ROOT / "tests/data/host-buffers-v1.pickle").read_bytes())
    assert samples.keys() == {*LAYOUTS, "bfloat16", "record"}
    for name, cut in LAYOUTS.items():
        expected = interop.wrap(cut(base()))
        assert np.array_equal(samples[name].to_numpy(), expected.to_numpy())
        assert (samples[name].strides, samples[name].readonly) == (
            expected.strides,
            expected.readonly,
        )
    assert samples["bfloat16"].to_numpy().astype(float).tolist() == [0.5, -2]
    assert samples["record"].dtype == RECORD and samples["record"].to_numpy()["tag"] == b"abc"


def test_the_header_is_as_documented():
    array = np.arange(6, dtype="<i2").reshape(2, 3)[::-1, ::2]
    function, (header, data) = interop.wrap(array).__reduce_ex__(4)
    assert (function.__module__, function.__name__) == ("interop.pickling", "restore")
    layout = {"dtype": "<i2", "shape": [2, 2], "strides": [-6, 4], "readonly": False}
    assert header == {"version": 1, "memory": "host", **layout}
    assert np.frombuffer(data, "<i2").tolist() == [0, 2, 3, 5]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "format 2.*Upgrade"),
        ({"shape": [1 << 60]}, "16 bytes of data, not"),
        ({"shape": [-4]}, "not a layout"),
        ({"strides": []}, "not a layout"),
        ({"shape": [1] * 64 + [4], "strides": [4] * 65}, "too many dimensions"),
        ({"dtype": "float7"}, "not a data type"),
        ({"dtype": ">f4"}, "foreign byte order"),
        ({"memory": "tape"}, "unknown kind, 'tape'"),
        ({"version": True}, "no format number"),
        ({"version": ...}, "no format number"),
        ({"shape": "", "strides": ""}, "not a list of integers"),
        ({"strides": [1 << 70]}, "damaged"),
        ({"strides": [1 << 55]}, "damaged, or a view"),
        ({"dtype": {"names": ["a"], "formats": ["<f4"], "offsets": [1 << 70]}}, "damaged"),
        ({"readonly": "no"}, "not a bool"),
        ({"readonly": ...}, "its header has no 'readonly'"),
    ],
)
def test_a_damaged_or_newer_pickle(change, message):
    header = pickling.describe(interop.wrap(np.zeros(4, "float32"))) | change
    with pytest.raises(pickle.UnpicklingError, match=message):
        pickling.restore({key: value for key, value in header.items() if value != ...}, bytes(16))


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.floats()
    | st.text(max_size=4)
    | st.integers(-9, 9)
    | st.sampled_from([-(2**63), 2**63, 2**60]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["base", "shape", "names", "formats"]), inner)
    ),
    max_leaves=5,
)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@settings(max_examples=500, deadline=None)
@given(st.sampled_from([None, "version", "memory", "dtype", "shape", "strides", "readonly"]), JSON)
def test_any_header_loads_or_is_called_damaged(key, value):
    header = pickling.describe(interop.wrap(np.zeros(4, "float32")))
    with contextlib.suppress(pickle.UnpicklingError):
        assert pickling.restore(header | {key: value} if key else value, bytes(16)).nbytes == 16


@pytest.mark.parametrize("route", COPIES)
def test_a_closed_buffer(route):
    with interop.wrap(b"abc") as buffer:
        pass
    with pytest.raises(ValueError, match="closed"):
        COPIES[route](buffer)


def test_deepcopy_keeps_identity():
    first, second = copy.deepcopy([buffer := interop.wrap(b"abc"), buffer])
    assert first is second is not buffer
