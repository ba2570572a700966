"""convert() and prefetch() among the real libraries, on a GPU."""

import numpy
import pytest
from hypothesis import given, settings
from support import checking, conversions, cuda, process
from support.cuda import Latch

import interop

cupy, torch = pytest.importorskip("cupy"), pytest.importorskip("torch")
SIDES = ["numpy cpu", "torch cpu", "jax cpu"]
SIDES += ["interop cuda", "cupy cuda", "torch cuda", "numba cuda", "jax cuda"]
SPARSE_SIDES = ["scipy cpu", "torch cpu", "torch cuda", "cupy cuda"]


@pytest.mark.parametrize("target", SIDES)
@pytest.mark.parametrize("source", SIDES)
@settings(max_examples=10, deadline=None, derandomize=True)
@given(conversions.cases())
def test_every_pair_in_any_layout_and_dtype(source, target, case):
    conversions.check(source, target, case)


@pytest.mark.filterwarnings("ignore:Sparse CS. tensor support")
@pytest.mark.parametrize("dtype", [None, "float64"])
@pytest.mark.parametrize("kind", ["csr", "csc", "coo"])
@pytest.mark.parametrize("target", SPARSE_SIDES)
@pytest.mark.parametrize("source", SPARSE_SIDES)
def test_sparse_matrices(source, target, kind, dtype):
    conversions.check_sparse(source, target, kind, dtype)


@pytest.mark.parametrize("is_ours", [True, pytest.param(False, marks=pytest.mark.control)])
def test_a_converted_batch_is_not_reused_under_its_consumer(is_ours):
    side = cuda.independent(torch.cuda.Stream, 1)
    torch.ones(4096, device="cuda").sum(), cupy.full(4096, 7, "float32")
    batch = {"x": cupy.ones(4096, "float32")}
    with Latch(side), torch.cuda.stream(side):
        x = interop.convert(batch, "torch")["x"] if is_ours else torch.from_dlpack(batch["x"])
        total = x.sum()
        del batch, x
        following = [cupy.full(4096, 7, "float32") for _ in range(4)]
        cuda.sync(1)
    side.synchronize()
    assert (total.item() == 4096) == is_ours and following


def test_pinned_tensors_are_uploaded_after_their_download():
    ones, pinned = torch.ones(64, device="cuda"), [torch.zeros(64).pin_memory() for _ in "ab"]
    Latch(1, patience=0.1)
    for each in pinned:
        each.copy_(ones, non_blocking=True)
    assert [each.sum() for each in interop.convert(pinned, "torch", device="cuda")] == [64, 64]


def test_the_batch_types_of_transformers_and_pyg():
    transformers = pytest.importorskip("transformers")
    data = pytest.importorskip("torch_geometric.data")
    encoding = transformers.BatchEncoding({"input_ids": numpy.ones((2, 3), "int64")})
    output = transformers.modeling_outputs.BaseModelOutput(torch.ones(2))
    graph = data.Data(x=torch.ones(2, 3), edge_index=torch.tensor([[0], [1]]))
    mixed = data.HeteroData(paper={"x": torch.ones(2, 3)})
    given = encoding, output, data.Batch.from_data_list([graph] * 2), mixed
    moved = interop.convert(given, "torch", device="cuda")
    assert list(map(type, moved)) == list(map(type, given))
    assert moved[0].input_ids.is_cuda and moved[1].last_hidden_state.is_cuda
    assert moved[2].to_data_list()[1].x.is_cuda and moved[3]["paper"].x.is_cuda
    assert not (given[1][0].is_cuda or given[2].x.is_cuda or mixed["paper"].x.is_cuda)


@pytest.mark.parametrize("is_prefetched", [False, True])
def test_tensors_of_special_kinds_reach_the_gpu_as_such(is_prefetched):
    kinds = pytest.importorskip("torchvision.tv_tensors")
    index = pytest.importorskip("torch_geometric").EdgeIndex([[0], [1]])
    boxes = kinds.BoundingBoxes([[0, 0, 1, 1]], format="xyxy", canvas_size=(4, 4))
    given = boxes, index, torch.nn.utils.rnn.pack_sequence([torch.ones(2, 4), torch.ones(1, 4)])
    if is_prefetched:
        (moved,) = interop.prefetch([given], "torch")
    else:
        moved = interop.convert(given, "torch", device="cuda")
    assert list(map(type, moved)) == list(map(type, given))
    assert moved[0].is_cuda and moved[0].canvas_size == (4, 4) and moved[1].is_cuda
    assert torch.nn.GRU(4, 1).cuda()(moved[2])[0].data.shape == (3, 1)


LARGE = 4 << 20


def test_an_object_that_moves_itself_and_xarray_over_cupy():
    lists = pytest.importorskip("torchvision.models.detection.image_list")
    images = lists.ImageList(torch.ones(1, 3, 4, 4), [(4, 4)])
    assert interop.convert([images], "torch", device="cuda")[0].tensors.is_cuda
    assert next(interop.prefetch([images], "torch")).tensors.is_cuda and images.tensors.is_cpu
    labelled = pytest.importorskip("xarray").DataArray(array := cupy.ones(4))
    assert interop.convert(labelled, "torch").data_ptr() == array.data.ptr


@pytest.mark.parametrize("size", [16, LARGE])
@pytest.mark.parametrize("how", ["convert", "prefetch"])
def test_an_upload_is_the_librarys_own(size, how):
    def uploaded(to, **options):
        batch = [numpy.ones(size, "uint8"), numpy.arange(4, dtype="int32")]
        if how == "prefetch":
            return list(interop.prefetch([batch] * 3, to))[-1][0]
        return interop.convert(batch, to, **options)[0]

    before = torch.cuda.memory_allocated()
    tensor = uploaded("torch", device="cuda")
    assert torch.cuda.memory_allocated() - before == max(size, 512)
    assert tensor.resize_(2 * size)[:size].sum() == size
    assert type(uploaded("cupy").data.mem) is cupy.cuda.memory.PooledMemory
    assert uploaded("numba").copy_to_host().sum() == size
    array = uploaded("jax")
    assert array.device.platform == "gpu" and not array.committed and array.sum() == size


@pytest.mark.parametrize("to", ["torch", "jax"])
@pytest.mark.parametrize("dtype", [None, "float16"])
def test_a_copy_has_read_its_source_when_the_call_returns(to, dtype):
    jax = pytest.importorskip("jax")
    own = cupy.cuda.Stream(non_blocking=True)
    side = cuda.independent(torch.cuda.Stream, own)
    with own, torch.cuda.stream(side):
        for _ in "ab":  # the first loads the kernels
            array = cupy.full(1 << 20, 7, "float32")
            cuda.sync(), Latch(side if to == "torch" else own, patience=0.1)
            copy = interop.convert(array, to, copy=True, dtype=dtype)
            array.fill(0)
            assert jax.block_until_ready(copy).min() == 7


def test_jax_shares_nothing_that_could_change():
    jax = pytest.importorskip("jax")
    tensor = torch.ones(1024, device="cuda")
    array = interop.convert(tensor, "jax")
    assert array.unsafe_buffer_pointer() != tensor.data_ptr() and not array.committed
    for to in ("torch", "cupy"):
        interop.convert(array, to)[...] = 5
    assert jax.jit(lambda x: x + 1, donate_argnums=0)(array).max() == 2 and array.is_deleted()
    assert tensor.max() == 1
    with pytest.raises(ValueError, match="does not fit in int32"):
        interop.convert(torch.tensor([1 << 40], device="cuda"), "jax")
    assert interop.convert(cupy.arange(3), "jax").tolist() == [0, 1, 2]


@pytest.mark.parametrize("to", ["torch", "cupy", "numba", "jax"])
def test_an_upload_on_a_named_stream(to):
    stream = cuda.independent(interop.Stream, 1)
    for dtype in (None, "float32"):
        result = interop.convert(
            numpy.ones(LARGE, "u1"), to, device="cuda", dtype=dtype, stream=stream
        )
        stream.sync()
        assert conversions.values(result).min() == 1


@pytest.mark.parametrize("to", ["torch", "cupy", "jax"])
@pytest.mark.parametrize("pin", [False, True])
def test_prefetch_gives_the_plain_loops_batches(to, pin):
    rows = torch.arange(12, dtype=torch.uint8)[:, None].expand(-1, LARGE // 2)
    loader = torch.utils.data.DataLoader(list(zip(rows, range(12), strict=True)), 2, pin_memory=pin)
    Latch(1, patience=0.1)
    seen = [(x[:, -1] + 0, y) for x, y in interop.prefetch(loader, to, dtype="float32")]
    assert [(x.tolist(), y.tolist()) for x, y in seen] == [
        ([n, n + 1],) * 2 for n in range(0, 12, 2)
    ]
    assert str(seen[0][0].dtype).endswith("float32") and "int" in str(seen[0][1].dtype)


def test_prefetch_holds_no_more_than_its_depth_behind_a_slow_step():
    interop.install(mr := interop.TrackingResource(interop.DeviceMemoryResource()), libraries=[])
    try:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        for _ in interop.prefetch([numpy.ones(LARGE, "uint8")] * 12, "torch", depth=2):
            Latch(1, patience=0.02)
        assert mr.peak_bytes + torch.cuda.max_memory_allocated() - before <= 4 * LARGE
    finally:
        interop.uninstall()


def test_a_prefetched_batch_is_ready_on_the_stream_that_takes_it():
    on_gpu, side = torch.zeros(1024, device="cuda"), cuda.independent(torch.cuda.Stream, 1)
    on_gpu.clone().add_(1).min(), cuda.sync()
    source = ((numpy.ones(LARGE, "uint8"), Latch(1, 0.05) and on_gpu.add_(1)) for _ in range(3))
    batches = interop.prefetch(source, "torch")
    del source
    next(batches)
    with torch.cuda.stream(side):
        assert [int(count.min()) for _, count in batches] == [2, 3]


def test_prefetch_keeps_a_gradient():
    weight = torch.ones(1, device="cuda", requires_grad=True)
    for _, doubled in interop.prefetch(
        [(numpy.ones(LARGE, "u1"), weight * 2) for _ in "ab"], "torch"
    ):
        doubled.sum().backward()
    assert weight.grad == 4


@pytest.mark.children
@pytest.mark.parametrize("framework", ["plain", "accelerate", "lightning", "trainer"])
def test_a_framework_trains_the_same_with_prefetch(framework, tmp_path):
    result = process.python(checking.PROGRAMS / "frameworks.py", framework, tmp_path)
    assert "the same" in result.stdout, result.stderr[-4000:]


@pytest.mark.children
def test_prefetch_passes_a_strict_check():
    program = """
import interop, torch
rows = torch.utils.data.TensorDataset(torch.randn(2048, 4096), torch.arange(2048))
model = torch.nn.Linear(4096, 4096).cuda()
for pin in (False, True):
    loader = torch.utils.data.DataLoader(rows, 256, pin_memory=pin)
    with torch.cuda.stream(torch.cuda.Stream() if pin else None):
        labels = [y + 0 * model(x).sum() for x, y in interop.prefetch(loader, "torch")]
        assert torch.cat(labels).tolist() == list(range(2048))
"""
    result = checking.check("--strict", "--", "-c", program)
    assert not result.returncode and not result.findings, result.stderr


@pytest.mark.children
def test_one_jax_array_is_copied_out_again_and_again():
    """XLA ends the process at exit if it has lost count of the array's DLPack tensors."""
    program = """
        import jax, torch, interop
        x = jax.numpy.ones(1 << 22)
        for _ in range(5000):
            interop.convert(x, "torch")
        torch.cuda.synchronize(), interop.drain()
        assert jax.jit(lambda x: x + 1, donate_argnums=0)(x).min() == 2 and x.is_deleted()
    """
    process.run(program, quiet=False)
