"""convert() and prefetch() among the real libraries, on a GPU."""

import numpy
import pytest
from hypothesis import given, settings
from support import checking, conversions, cuda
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


@pytest.mark.parametrize("is_hidden", [False, True])
def test_a_pinned_loader_is_uploaded_while_the_default_stream_is_busy(is_hidden):
    loader = torch.utils.data.DataLoader(torch.arange(64.0).view(8, 8), 2, pin_memory=True)
    list(interop.prefetch(loader, "torch")), cuda.sync()
    batches = interop.prefetch(iter(loader) if is_hidden else loader, "torch", depth=1)
    kept, latch = [next(batches)], Latch(1, patience=2)
    kept += batches
    assert latch.timed_out == is_hidden
    latch.open()
    assert torch.cat(kept).flatten().tolist() == list(range(64))


@pytest.mark.children
def test_prefetch_passes_a_strict_check():
    program = """
import interop, torch
rows = torch.utils.data.TensorDataset(torch.randn(512, 4096), torch.arange(512))
model = torch.nn.Linear(4096, 4096).cuda()
for pin in (False, True):
    loader = torch.utils.data.DataLoader(rows, 32, pin_memory=pin)
    with torch.cuda.stream(torch.cuda.Stream() if pin else None):
        labels = [y + 0 * model(x).sum() for x, y in interop.prefetch(loader, "torch")]
        assert torch.cat(labels).tolist() == list(range(512))
"""
    result = checking.check("--strict", "--", "-c", program)
    assert not result.returncode and not result.findings, result.stderr
