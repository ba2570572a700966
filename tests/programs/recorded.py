"""torch's recipe for a second stream, on each kind of tensor that interop gives it."""

import itertools
import tempfile

import cupy
import torch
from support import cuda
from support.cuda import SIZE, Latch

import interop


def filled(value):
    return cupy.full(SIZE // 4, value, "float32")


def from_our_pool(value):
    buffer = interop.empty(SIZE // 4, "float32")
    buffer.fill(value)
    return buffer.to_torch()


SOURCES = {
    "to_torch": lambda value: interop.wrap(filled(value)).to_torch(),
    "from_dlpack": lambda value: torch.from_dlpack(interop.wrap(filled(value))),
    "convert": lambda value: interop.convert(filled(value), "torch"),
    "our pool": from_our_pool,
}
FORMS = {
    "method": lambda tensor, side: tensor.record_stream(side),
    "a view's": lambda tensor, side: tensor[5:].view(torch.int32).record_stream(side),
    "operator": lambda tensor, side: torch.ops.aten.record_stream(tensor, side),
    "external": lambda tensor, side: tensor.record_stream(
        torch.cuda.ExternalStream(side.cuda_stream)
    ),
}


def plain(value):
    return torch.from_dlpack(filled(value))


def survives(make, form, side):
    [make(9) for _ in range(8)], cuda.sync(), interop.drain()
    tensor = make(1)
    side.wait_stream(torch.cuda.current_stream())
    with Latch(side):
        seen = cuda.read(side, tensor.data_ptr())
        form(tensor, side)
        del tensor
        others = [make(9) for _ in range(4)]
        cuda.sync(1)
    cuda.sync()
    return bool(others) and (seen.view("float32") == 1).all()


def gradient_survives(make, side):
    """Autograd takes a gradient to the stream of the forward pass, and records that itself."""

    def with_backward(rule):
        class Layer(torch.autograd.Function):
            forward = staticmethod(lambda _, x: x * 1)
            backward = staticmethod(lambda _, upstream: rule(upstream))

        return Layer.apply

    def slowly(upstream):
        cuda.prepare(), Latch(side, patience=0.1)
        return upstream * 1

    x, w = (torch.ones(SIZE // 4, device="cuda", requires_grad=True) for _ in "xw")
    kept, main = [], torch.cuda.current_stream()
    other = with_backward(lambda upstream: kept.extend(make(9) for _ in range(4)) or upstream)(w)
    side.wait_stream(main)
    with torch.cuda.stream(side):
        y = with_backward(slowly)(x)
    main.wait_stream(side)
    (with_backward(lambda _: make(1))(y).sum() + other.sum()).backward()
    cuda.sync()
    return float(x.grad.max()) == 1


def collective_survives(make, group, side):
    """The collective's own stream waits for the one that is current when it begins."""
    result, tensor = torch.zeros(SIZE // 4, device="cuda"), make(1)
    cuda.sync()
    with torch.cuda.stream(side):
        Latch(side, patience=0.1)
        work = torch.distributed.all_gather([result], tensor, group, async_op=True)
    del tensor
    others = [make(9) for _ in range(4)]
    work.wait(), cuda.sync()
    return bool(others) and float(result.max()) == 1


def main(setting):
    if setting == "all":
        interop.install()
    if setting == "others":
        interop.install(libraries=["cupy"])
    if setting == "deaf":
        interop._native.intercept_record_stream(may_hook=False)
    sources = SOURCES
    if setting == "safe":
        interop.protect()
        sources = SOURCES | {"the libraries' own": plain}
    torch.ones(1, device="cuda"), cuda.prepare()
    side = cuda.independent(torch.cuda.Stream, 1)
    for (source, make), (name, form) in itertools.product(sources.items(), FORMS.items()):
        assert survives(make, form, side), (source, name)
    for source, make in sources.items():
        assert all(gradient_survives(make, side) for _ in range(2)), source
    if setting != "plain":
        return
    assert not any(survives(plain, form, side) for form in FORMS.values()), "the control"
    assert not all(gradient_survives(plain, side) for _ in range(4)), "the control"
    with tempfile.TemporaryDirectory() as folder:
        torch.distributed.init_process_group("nccl", f"file://{folder}/x", rank=0, world_size=1)
        for group in (None, torch.distributed.new_group(backend="gloo")):
            assert all(collective_survives(SOURCES["convert"], group, side) for _ in range(3))
        torch.distributed.destroy_process_group()
