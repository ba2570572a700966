"""torch on the CPU."""

import weakref

import numpy as np
import pytest
from support import process
from support.layouts import LAYOUTS, base
from support.resources import Recording

import interop

torch = pytest.importorskip("torch")
ROUTES = [interop.Buffer.to_torch, torch.from_dlpack, torch.as_tensor, torch.asarray]
DTYPES = (
    "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64 "
    "complex32 complex64 complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz "
    "float8_e8m0fnu float4_e2m1fn_x2"
)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("name", DTYPES.split())
@pytest.mark.parametrize("route", ROUTES[:2])
def test_dtypes_survive_a_round_trip(name, route):
    source = torch.arange(32, dtype=torch.uint8).view(getattr(torch, name))
    buffer = interop.wrap(source)
    back = route(buffer)
    assert (back.dtype, back.shape, back.data_ptr()) == (
        source.dtype,
        source.shape,
        source.data_ptr(),
    )
    assert buffer.view(source.dtype).dtype == buffer.dtype


@pytest.mark.parametrize("name", ["float8_e3m4", "int4", "float4_e2m1fn", "S4", "longdouble"])
def test_a_dtype_that_torch_lacks(name):
    with pytest.raises(BufferError, match="torch has no dtype"):
        interop.empty(2, name, mr=Recording()).to_torch()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("route", ROUTES)
def test_layouts(layout, route):
    source = LAYOUTS[layout](base())
    if layout in ("reversed", "partly reversed"):
        with pytest.raises(BufferError, match="negative strides"):
            route(interop.wrap(source))
        return
    tensor = route(interop.wrap(source))
    np.testing.assert_array_equal(interop.wrap(tensor).to_numpy(), source, strict=True)
    assert not source.size or tensor.data_ptr() == source.ctypes.data


@pytest.mark.parametrize("route", ROUTES)
def test_a_tensor_outlives_close_and_then_frees(route):
    mr = Recording()
    with interop.empty(16, "int32", mr=mr) as buffer:
        buffer.fill(5)
        tensor = route(buffer)
    assert tensor.tolist() == [5] * 16 and not mr.freed
    del tensor
    interop.drain()
    assert len(mr.freed) == 1


def test_to_like():
    buffer = interop.wrap(base())
    for like in (torch.nn.Parameter(torch.zeros(1)), np.zeros(1), buffer):
        result = buffer.to_like(like)
        assert isinstance(like, type(result)) and interop.wrap(result).handle == buffer.handle
    with pytest.raises(TypeError, match="not a list"):
        buffer.to_like([])


def fake():
    with torch._subclasses.FakeTensorMode():
        return torch.ones(2)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.ones(2, dtype=torch.complex64).conj(), "conjugated"),
        (lambda: torch.ones(2, dtype=torch.complex64).conj().imag, "negated"),
        (lambda: torch.ones(2, device="meta"), "meta"),
        (fake, "fake"),
        (lambda: torch._efficientzerotensor(2), "zero tensor"),
        (lambda: torch.eye(2).to_sparse(), "sparse"),
        (lambda: torch.eye(2).to_sparse_csr(), "sparse"),
        (lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]), "nested"),
        (lambda: torch.ones(2, requires_grad=True), "requires grad"),
        (lambda: torch.nn.Parameter(torch.ones(2)), "requires grad"),
    ],
)
def test_tensors_whose_memory_is_not_their_value(make, cause):
    with pytest.raises(BufferError, match=cause):
        interop.wrap(make())


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad, torch.func.functionalize])
def test_a_tensor_inside_a_transform(transform):
    with pytest.raises(BufferError, match=r"^cannot wrap a tensor inside torch.vmap.{,70}$"):
        transform(interop.wrap)(torch.ones(2, 2))


def test_a_copy_only_where_torch_needs_one():
    array = np.arange(6, dtype="float32")
    for part, shares in ((array[::2], True), (array[::-1], False)):
        for copy in (None, True):
            tensor = interop.wrap(part).to_torch(copy=copy)
            assert tensor.tolist() == part.tolist()
            assert (tensor.data_ptr() == part.ctypes.data) == (shares and not copy)


def test_a_tensor_that_requires_grad_wraps_inside_a_function():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return interop.wrap(interop.wrap(x).to_numpy() * 2).to_like(x)

        @staticmethod
        def backward(ctx, grad):
            return grad * 2

    x = torch.ones(3, requires_grad=True)
    y = Double.apply(x)
    y.sum().backward()
    assert y.tolist() == x.grad.tolist() == [2, 2, 2]


def test_writes_bump_the_version():
    tensor = torch.zeros(3)
    buffer = interop.wrap(tensor).view(shape=3)
    with buffer.use():
        assert tensor._version == 0
    with buffer.use(write=True):
        pass
    assert tensor._version == 1
    buffer.fill(1)
    interop.wrap(np.full(3, 2, "f4")).copy_to(tensor)
    assert tensor._version == 3 and tensor.tolist() == [2, 2, 2]


def test_inference_tensors_have_no_version():
    with torch.inference_mode():
        tensor = torch.zeros(2)
    interop.wrap(tensor).fill(4)
    assert tensor.tolist() == [4, 4]


@pytest.mark.parametrize(
    "swap",
    [
        lambda module: setattr(module.weight, "data", torch.zeros(1)),
        lambda module: module.weight.set_(torch.zeros(1)),
        torch.nn.Module.half,
    ],
    ids=["data", "set_", "half"],
)
def test_a_buffer_owns_the_storage_of_its_tensor(swap):
    module = torch.nn.Linear(1024, 1024)
    with torch.no_grad():
        buffer = interop.wrap(module.weight.fill_(3))
        alive = weakref.ref(module.weight.untyped_storage())
        swap(module)
    assert alive() is not None and (buffer.to_numpy() == 3).all()
    buffer.close()
    assert alive() is None


@pytest.mark.children
def test_torchs_captures_are_announced_whichever_is_imported_first():
    for order in ("torch, interop", "interop, torch"):
        process.run(f"""
            import {order}
            assert torch.cuda.CUDAGraph.capture_begin.__code__.co_name == "announced_begin"
            assert "interop" not in type(torch.cuda.graphs.__loader__).__module__
        """)


@pytest.mark.children
def test_protect_leaves_torchs_own_ways_to_ask_for_a_capsule_working():
    program = """
        import pickle, warnings, numpy, torch, interop
        from torch.utils import dlpack

        class ExportOnly(torch.Tensor):
            allowed = {torch.Tensor.__dlpack__, torch.Tensor.__dlpack_device__}

            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                assert function in cls.allowed, function
                with torch._C.DisableTorchFunctionSubclass():
                    return function(*args, **(kwargs or {}))

        warnings.simplefilter("error", RuntimeWarning)
        interface, tensor = torch.Tensor.__cuda_array_interface__, torch.ones(4)
        interop.protect()
        assert torch.Tensor.__cuda_array_interface__ is interface
        assert pickle.loads(pickle.dumps(torch.Tensor.__dlpack__)) is torch.Tensor.__dlpack__
        assert torch.from_dlpack(dlpack.to_dlpack(data=tensor)).sum() == 4
        assert torch.from_dlpack(dlpack.to_dlpack(tensor.clone().requires_grad_() * 7)).sum() == 28
        assert torch.from_dlpack(tensor.as_subclass(ExportOnly)).sum() == 4
        if hasattr(dlpack, "ReadOnlyTensorWrapper"):
            wrapper = dlpack.ReadOnlyTensorWrapper(tensor)
            assert not numpy.from_dlpack(wrapper).flags.writeable
            assert interop.wrap(wrapper).readonly
            assert interop.wrap(wrapper).handle == tensor.data_ptr()
    """
    process.run(program, quiet=False)


@pytest.mark.children
@pytest.mark.parametrize(
    "forward",
    [
        "def __dlpack__(self, **options): return self.buffer.__dlpack__(**options)",
        "def __dlpack__(self, **options): return (lambda: self.buffer.__dlpack__(**options))()",
        "def __getattr__(self, name): return getattr(self.buffer, name)",
    ],
)
def test_a_class_that_forwards_negative_strides_does_not_end_the_process(forward):
    process.run(f"""
        import numpy, pytest, torch, interop
        class Forwarder:
            def __init__(self, buffer): self.buffer = buffer
            def __dlpack_device__(self): return self.buffer.__dlpack_device__()
            {forward}
        buffer = interop.wrap(numpy.arange(3))
        for array in (Forwarder(buffer[::-1]), Forwarder(Forwarder(buffer[::-1]))):
            assert numpy.from_dlpack(array).tolist() == [2, 1, 0]
            with pytest.raises(BufferError, match="torch cannot take negative strides"):
                torch.from_dlpack(array)
        assert torch.from_dlpack(Forwarder(buffer)).tolist() == [0, 1, 2]
    """)


GROWTHS = {
    "resize_": lambda tensor: tensor.resize_(1 << 16),
    "out=": lambda tensor: torch.ones(1 << 16, out=tensor.resize_(0)),
    "a view's": lambda tensor: tensor[:1].resize_(1 << 16),
    "the storage's": lambda tensor: tensor.untyped_storage().resize_(0),
}


@pytest.mark.parametrize("grow", GROWTHS.values(), ids=GROWTHS)
def test_a_shared_tensor_cannot_be_resized_until_its_last_share_ends(grow):
    tensor = torch.ones(4096)
    arrays = [interop.wrap(each).to_numpy() for each in (tensor, tensor[1:])]
    while arrays:
        with pytest.raises(RuntimeError, match="not resizable"):
            grow(tensor.view(-1))
        assert (arrays.pop() == 1).all()
    address = tensor.data_ptr()
    grow(tensor)
    assert tensor.untyped_storage().data_ptr() != address


@pytest.mark.parametrize("pin", [torch.Tensor.numpy, torch.Tensor.share_memory_])
def test_what_torch_made_unresizable_meanwhile_stays_so(pin):
    tensor, twin = torch.ones(8), torch.ones(8)
    with interop.wrap(tensor):
        kept = pin(tensor), pin(twin)
    assert kept and tensor.untyped_storage().resizable() <= twin.untyped_storage().resizable()


def test_an_empty_tensor_is_free_to_grow():
    with interop.wrap(tensor := torch.empty(0)):
        assert torch.ones(4, out=tensor).tolist() == [1] * 4


@pytest.mark.children
def test_host_tensors_do_not_start_cuda():
    process.run(
        """
        import torch, interop
        assert interop.wrap(torch.ones(2)).to_torch().tolist() == [1, 1]
        assert not torch.cuda.is_initialized()
        """,
        gpu=False,
        quiet=False,
    )
