"""Host Buffers on a real Dask cluster of processes."""

import numpy as np
import pytest
from support import process
from support.layouts import LAYOUTS, base

import interop

distributed = pytest.importorskip("distributed")
pytest.importorskip("interop.adapters.dask")


@pytest.mark.parametrize("family", ["dask", "cuda"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_serializers(family, layout):
    original = interop.wrap(LAYOUTS[layout](base()))
    header, frames = distributed.protocol.serialize(original, serializers=[family])
    assert header["serializer"] == family
    stored = distributed.protocol.serialize_bytes(original, serializers=[family])
    for loaded in (
        distributed.protocol.deserialize(header, frames),
        distributed.protocol.deserialize_bytes(stored),
    ):
        assert (loaded.strides, loaded.readonly) == (original.strides, original.readonly)
        assert np.array_equal(loaded.to_numpy(), original.to_numpy())


def test_sizeof():
    from dask.sizeof import sizeof

    with interop.wrap(np.zeros((10, 10))) as buffer:
        assert sizeof(buffer) == 800 and sizeof(buffer.view(shape=(9, 10), strides=(0, 8))) == 80
    assert sizeof(buffer) == 0


def test_the_plugin_checks_its_options_on_the_client():
    from interop.adapters.dask import InteropPlugin

    for options, message in [
        ({"limit": "a lot"}, "not a size"),
        ({"libraries": ["tensorflow"]}, "libraries takes a list"),
        ({"ordering": "fast"}, "ordering must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            InteropPlugin(**options)


@pytest.mark.children
@pytest.mark.parametrize("plugin", ["plugin", "bare"])
def test_a_job_on_two_workers_one_of_which_restarts(plugin):
    result = process.python("-m", "support.dask_job", "host", plugin, gpu=False)
    assert (result.returncode, result.stdout) == (0, "equal, 0 bytes live\n"), result.stderr


@pytest.mark.children
def test_a_missing_extra():
    process.run("""
        import sys, pytest
        sys.modules["dask"] = None
        with pytest.raises(ImportError, match=r"pip install '.\\[dask\\]'"):
            import interop.adapters.dask
    """)
