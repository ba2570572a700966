"""Copies and fills on the GPU, and DLPack's `copy` and `dl_device`."""

import numpy as np
import pytest
from support.dlpack import Consumer
from support.layouts import LAYOUTS, base, on_gpu

import interop

WRITABLE = [name for name in LAYOUTS if name != "broadcast"]
KINDS = {2: "Device", 3: "Pinned", 13: "Managed", 1: "Host"}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_is_copied_to_the_host_on_request(layout):
    cut = LAYOUTS[layout]
    _, view = on_gpu(base(), cut)
    np.testing.assert_array_equal(np.array(view), cut(base()), strict=True)
    np.testing.assert_array_equal(np.from_dlpack(view, device="cpu"), cut(base()), strict=True)
    duplicate = interop.wrap(view.__dlpack__(max_version=(1, 0), copy=True))
    np.testing.assert_array_equal(np.array(duplicate), cut(base()), strict=True)
    assert not duplicate.is_host_accessible and (not view.size or duplicate.handle != view.handle)


@pytest.mark.parametrize("layout", WRITABLE)
@pytest.mark.parametrize("source", ["host", "device"])
def test_copy_from(layout, source):
    cut, expected = LAYOUTS[layout], base()
    whole, view = on_gpu(base(), cut)
    cut(expected)[...] = values = np.array(-cut(base()))
    view.copy_from(values if source == "host" else on_gpu(values)[0])
    np.testing.assert_array_equal(np.array(whole), expected)


@pytest.mark.parametrize("layout", WRITABLE)
@pytest.mark.parametrize(
    "value", [np.uint8(7), np.int16(-2), np.float32(1.5), 1.5, 0.0, 1 + 2j, np.bytes_(b"abc")]
)
def test_fill(layout, value):
    cut, expected = LAYOUTS[layout], base().astype(np.array(value).dtype)
    whole, view = on_gpu(expected, cut)
    view.fill(value)
    cut(expected)[...] = value
    np.testing.assert_array_equal(np.array(whole), expected)


def test_device_memory_is_never_copied_silently():
    buffer = interop.empty(4, "float32")
    with pytest.raises(BufferError, match="copy_to"):
        buffer.to_numpy()
    with pytest.raises(TypeError, match="Ask for a copy"):
        np.asarray(buffer)


@pytest.mark.parametrize("source", KINDS)
@pytest.mark.parametrize("target", KINDS)
def test_dl_device(source, target):
    buffer = interop.empty(
        (2, 3, 4), "float32", mr=getattr(interop, f"{KINDS[source]}MemoryResource")()
    )
    buffer.copy_from(base())
    assert buffer.__dlpack_device__() == (source, 0)
    in_place = source == target or (source in (3, 13) and target in (1, 2))
    ask = {"max_version": (1, 0), "dl_device": (target, 0)}
    consumer = Consumer(buffer.__dlpack__(**ask))
    assert consumer.tensor.device_type == target
    assert (consumer.data == buffer.handle, consumer.managed.flags) == (
        in_place,
        0 if in_place else 2,
    )
    consumer.delete()
    np.testing.assert_array_equal(np.array(interop.wrap(buffer.__dlpack__(**ask))), base())
    if not in_place:
        with pytest.raises(BufferError, match="copy=False"):
            buffer.__dlpack__(**ask, copy=False)


def test_a_misaligned_view_is_not_exported():
    view = interop.empty(64, "uint8").view("float32", 4, offset=2)
    for export in (view.__dlpack__, lambda: view.__cuda_array_interface__):
        with pytest.raises(BufferError, match="aligned to 4 bytes"):
            export()
    view.fill(1.5)
    assert (np.array(view) == 1.5).all()
