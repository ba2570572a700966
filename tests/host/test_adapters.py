"""register_adapter(), and Warp through the entry point."""

import pytest
from support import process, sim

import interop


@pytest.mark.children
def test_warp_on_its_cpu_device(tmp_path):
    pytest.importorskip("warp")
    program = """
        import sys, numpy, interop
        from support.ops import product, scale
        interop.wrap(numpy.zeros(1))
        assert "warp" not in sys.modules
        base = numpy.arange(6, dtype="float32").reshape(2, 3)
        array = interop.wrap(base).export("warp")
        import warp
        assert type(array) is warp.array and array.ptr == base.ctypes.data
        assert interop.wrap(array).to_like(array).ptr == array.ptr
        flipped = interop.wrap(base)[::-1].to_like(array, copy=None)
        assert flipped.numpy().tolist() == base[::-1].tolist()
        assert type(result := scale(array)) is warp.array
        assert product(base, result).tolist() == (2 * base * base).tolist()
        made = interop.empty_like(array, dtype="int8")
        assert (made.shape, made.dtype) == ((2, 3), warp.int8)
        for source in (base, base.T):
            copy = interop.convert({"x": source}, "warp", copy=True)["x"]
            assert copy.deleter and copy.numpy().tolist() == source.tolist()
        assert not interop.convert(base, "warp").deleter
    """
    path = f"{sim.ROOT}/tests/support/warp_adapter:{process.environment()['PYTHONPATH']}"
    process.run(program, quiet=False, gpu=False, PYTHONPATH=path, WARP_CACHE_PATH=str(tmp_path))


@pytest.mark.children
def test_a_type_that_was_wrapped_before_its_adapter_came():
    process.run("""
        import numpy, pytest, interop
        from support.ops import scale
        class Image:
            def __init__(self, pixels): self.pixels = pixels
        image = Image(numpy.ones(3))
        with pytest.raises(TypeError):
            interop.wrap(image)
        interop.register_adapter(
            "images", arrays=Image, export=lambda buffer, stream: Image(buffer.to_numpy(stream=stream)),
            wrap=lambda image, stream: interop.wrap(image.pixels, stream=stream))
        assert scale(image).pixels.tolist() == [2] * 3
        assert interop.wrap(image).export("images", copy=True).pixels.base is not image.pixels
        with pytest.raises(ValueError, match="Image cannot be given to the adapter 'other'"):
            interop.register_adapter("other", arrays=Image, export=print)
    """)


@pytest.mark.parametrize(
    ("name", "options", "kind", "message"),
    [
        ("torch", {}, ValueError, "named 'torch' already"),
        ("a b", {}, ValueError, "must be an identifier"),
        ("mine", {"arrays": "Image"}, TypeError, "a type or a tuple of types"),
        ("mine", {"arrays": object}, ValueError, "object cannot be given"),
        ("mine", {"convert": print}, TypeError, "must be an interop.ConvertHooks"),
        ("mine", {"install": 3}, TypeError, "takes functions"),
    ],
)
def test_mistakes(name, options, kind, message):
    with pytest.raises(kind, match=message):
        interop.register_adapter(name, **{"arrays": range, "export": print} | options)
    with pytest.raises(ValueError, match="no adapter for 'mine'"):
        interop.wrap(b"1").export("mine")


@pytest.mark.children
def test_an_adapter_that_comes_in_the_middle_of_a_wrap():
    """torch's native importer reads attributes, and then declines a tensor that requires grad."""
    pytest.importorskip("torch")
    program = """
        import itertools, torch, interop
        numbers = itertools.count()
        class Registering(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                name = f"other{next(numbers)}"
                interop.register_adapter(name, arrays=type(name, (), {}), export=print)
                return function(*args, **kwargs or {})
        tensor = torch.ones(2, requires_grad=True)
        with torch.no_grad(), Registering():
            buffer = interop.wrap(tensor)
        assert buffer.to_numpy().tolist() == [1, 1] and next(numbers)
    """
    process.run(program, MALLOC_PERTURB_="165", GLIBC_TUNABLES="glibc.malloc.tcache_count=0")
