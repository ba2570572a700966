"""convert() among the libraries, on the host."""

import sys
import types

import numpy
import pandas
import PIL.Image
import pytest
from hypothesis import given, settings
from support import conversions

import interop
from interop import convert

SIDES = ["numpy cpu", "interop cpu", "torch cpu", "jax cpu"]
SPARSE_SIDES = ["scipy cpu", "torch cpu"]
BASE = numpy.arange(6, dtype="float32").reshape(2, 3)


@pytest.fixture
def sparse():
    return pytest.importorskip("scipy.sparse")


@pytest.mark.parametrize("target", SIDES)
@pytest.mark.parametrize("source", SIDES)
@settings(max_examples=40, deadline=None, derandomize=True)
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


def test_every_way_to_name_a_library(torch, jax):
    compat = types.ModuleType("package.externals.array_api_compat.torch")
    for to in ("torch", torch, torch.nn, torch.Tensor, torch.ones(1), compat):
        assert convert(BASE, to).data_ptr() == BASE.ctypes.data
    for to in (jax, jax.numpy, "jax.numpy", jax.numpy.ones(1)):
        assert isinstance(convert(BASE, to), jax.Array)
    for to in ("interop", interop, interop.wrap(BASE)):
        assert type(convert(BASE, to)) is interop.Buffer


def test_an_array_that_needs_nothing_is_itself(torch):
    for array in (BASE, numpy.array([None]), numpy.ma.array([1]), BASE.astype(">f4")):
        assert convert(array, "numpy", device="cpu", copy=False) is array
    parameter = torch.nn.Parameter(torch.ones(2))
    assert convert(parameter, torch, dtype=torch.float32, device=torch.device("cpu")) is parameter


def test_what_wrap_refuses_is_copied(torch):
    tensor = torch.tensor([1 + 2j], requires_grad=True).conj()
    for _ in "ab":
        assert convert(tensor, "numpy").tolist() == [1 - 2j]
        assert convert(BASE.astype(">f4"), "torch").tolist() == BASE.tolist()
        assert convert(BASE[::-1], "torch").tolist() == BASE[::-1].tolist()
    for array, to in ((tensor, "numpy"), (BASE.astype(">f4"), "torch"), (BASE[::-1], "torch")):
        with pytest.raises(BufferError):
            convert(array, to, copy=False)


def test_a_tensor_keeps_its_graph_only_in_torch(torch):
    weight = torch.ones(3, requires_grad=True)
    assert convert(weight, "numpy").ctypes.data == weight.data_ptr()
    (
        convert(weight, "torch", dtype="float64").sum() + convert(weight, torch, copy=True).sum()
    ).backward()
    assert weight.grad.tolist() == [2, 2, 2]
    with pytest.raises(BufferError, match="copy=False"):
        convert(weight, "torch", dtype="float16", copy=False)


def test_jax_narrows_as_it_does_itself(jax):
    for array in (numpy.float64([1 / 3]), numpy.int64([-(1 << 31)]), numpy.complex128([1j])):
        ours, theirs = convert(array, "jax"), jax.numpy.asarray(array)
        assert (ours.dtype, ours.tolist()) == (theirs.dtype, theirs.tolist())
        with pytest.raises(BufferError):
            convert(array, "jax", copy=False)
    assert convert(numpy.float64([1.5]), "jax", dtype="float64").dtype == "float32"
    assert convert(numpy.int64([1 << 40]), "jax", dtype="float32").tolist() == [2.0**40]
    assert convert(jax.numpy.ones(2), "numpy", dtype="float64").dtype == "float64"


def test_a_traced_array_can_only_stay(jax):
    assert jax.jit(lambda x: convert(x, "jax", dtype="int32"))(BASE).dtype == "int32"
    with pytest.raises(BufferError, match="cannot convert data: .*inside jax.jit"):
        jax.jit(lambda x: convert(x, "numpy"))(BASE)


class Foreign:
    """An array of a library that has no adapter."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


@pytest.fixture
def foreign(monkeypatch):
    def from_dlpack(given):
        if not (array := numpy.from_dlpack(given)).flags.c_contiguous:
            raise BufferError("it has gaps")
        return Foreign(array)

    module = types.ModuleType("foreign")
    module.from_dlpack = from_dlpack
    monkeypatch.setitem(sys.modules, "foreign", module)
    monkeypatch.setattr(Foreign, "__module__", "foreign")
    return module


def test_any_library_with_dlpack_is_a_source_and_a_target(foreign):
    assert convert(Foreign(BASE), "numpy").ctypes.data == BASE.ctypes.data
    for to in (foreign, "foreign", Foreign(BASE)):
        assert convert(BASE, to).array.ctypes.data == BASE.ctypes.data
    assert convert(BASE.T, foreign).array.tolist() == BASE.T.tolist()
    assert convert(Foreign(BASE), foreign, dtype="int8").array.dtype == "int8"
    with pytest.raises(BufferError, match="it has gaps"):
        convert(BASE.T, foreign, copy=False)


@pytest.mark.filterwarnings("ignore:Sparse CS. tensor support")
def test_sparse_matrices_share_their_parts_or_none(torch, sparse):
    matrix = sparse.csr_array(BASE)
    tensor = convert(matrix, "torch", copy=False)
    assert tensor.values().data_ptr() == matrix.data.ctypes.data
    assert tensor.col_indices().data_ptr() == matrix.indices.ctypes.data
    assert convert(matrix, "scipy") is matrix

    cast = convert(matrix, "numpy", dtype="int8")
    cast.data[0] = 0
    cast.eliminate_zeros()
    assert matrix.toarray().tolist() == BASE.tolist()
    assert type(convert(sparse.csr_matrix(BASE), sparse, copy=True)) is sparse.csr_matrix


@pytest.mark.filterwarnings("ignore:Sparse CS. tensor support")
def test_sparse_matrices_that_are_out_of_order(torch, sparse):
    repeats = sparse.csr_array(([1.0, 2, 3], [2, 0, 2], [0, 3]), shape=(1, 3))
    uncoalesced = torch.sparse_coo_tensor(
        [[0, 0, 0], [2, 0, 2]], [1.0, 2, 3], (1, 3), check_invariants=True
    )
    for matrix in (repeats, repeats.tocoo(), sparse.lil_array([[2.0, 0, 4]])):
        assert convert(matrix, "torch").to_dense().tolist() == [[2, 0, 4]]
        with pytest.raises(BufferError):
            convert(matrix, "torch", copy=False)
    assert repeats.indices.tolist() == [2, 0, 2]
    assert convert(uncoalesced, "scipy").toarray().tolist() == [[2, 0, 4]]


@pytest.mark.parametrize(
    ("leaf", "to", "error", "remedy"),
    [
        (numpy.longdouble([1]), "torch", BufferError, "torch has no dtype float128. Pass dtype="),
        (numpy.ma.array([1]), "interop", BufferError, r"its \.data"),
        (numpy.int64([1 << 31]), "jax", ValueError, "does not fit in int32.*jax_enable_x64"),
    ],
)
def test_an_error_names_the_leaf_and_the_remedy(leaf, to, error, remedy):
    pytest.importorskip(to)
    with pytest.raises(error, match=rf'cannot convert data\["mask"\]\[2\]: .*{remedy}'):
        convert({"image": BASE, "mask": [0, BASE, leaf]}, to)


def test_a_sparse_matrix_for_a_library_with_none(sparse):
    with pytest.raises(BufferError, match=r"data\[0\]: interop has no sparse matrices.*toarray"):
        convert([sparse.csr_array(BASE)], "interop")


@pytest.mark.parametrize(
    ("to", "options", "error", "message"),
    [
        ("cuda:0", {}, ValueError, "give a place as device="),
        ("cuda", {}, ValueError, "'cuda' is a device"),
        ("cpu", {}, ValueError, "'cpu' is a device"),
        (numpy.float32, {}, TypeError, "is a dtype"),
        (numpy.dtype("f4"), {}, TypeError, "is a dtype"),
        ("float32", {}, TypeError, "is a dtype"),
        ("interop", {"dtype": {"real": "f4"}}, TypeError, "not a data type"),
        ("", {}, ValueError, "no installed library"),
        ("json", {}, TypeError, "json is neither a library that has from_dlpack"),
        (None, {}, TypeError, "a NoneType is neither"),
        ("numpy", {"device": "cuda"}, ValueError, "numpy cannot have an array on a GPU"),
        ("interop", {"device": "tpu"}, ValueError, "expected 'cpu', 'cuda'"),
        ("interop", {"device": "cuda:99"}, ValueError, "99"),
        ("interop", {"dtype": "real"}, TypeError, "not a data type"),
        ("interop", {"copy": "yes"}, TypeError, "copy must be"),
    ],
)
def test_a_bad_argument_is_refused_even_with_no_arrays(to, options, error, message):
    with pytest.raises(error, match=message):
        convert([], to, **options)


def test_what_only_numpy_can_read():
    series, image = pandas.Series([1.0, 2.0]), PIL.Image.new("L", (2, 1), 7)
    result = convert({"series": series, "image": image, "table": series.to_frame()}, "interop")
    assert [each.to_numpy().tolist() for each in result.values()] == [[1, 2], [[7, 7]], [[1], [2]]]
    address = series.to_numpy().ctypes.data
    assert result["series"].handle == convert(series, "interop", copy=False).handle == address
    assert convert(series, "numpy", copy=True).ctypes.data != address
    with pytest.raises(BufferError, match=r"data\[0\]: .* only copies"):
        convert([image], "numpy", copy=False)


def test_a_mask_behind_an_array_like_is_not_dropped():
    class Variable:
        def __array__(self):
            return numpy.ma.array([1, 2], mask=[False, True])

    with pytest.raises(BufferError, match="has a mask"):
        convert(Variable(), "interop")


def test_jaxs_keys_pass_through(jax):
    key = jax.random.key(0)
    assert convert([key], "numpy")[0] is key


def test_a_tensor_that_only_stands_for_another(torch):
    class EdgeIndex(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *_):
            raise NotImplementedError

        def as_tensor(self):
            return inner

    inner = torch.ones(2)
    index = torch.Tensor._make_wrapper_subclass(EdgeIndex, inner.shape)
    assert convert(index, "numpy").ctypes.data == inner.data_ptr()


def test_a_table_of_mixed_columns_is_cast():
    table = pandas.DataFrame({"a": [1.5], "b": [True]})
    assert convert(table, "interop", dtype="float32").to_numpy().tolist() == [[1.5, 1]]
    with pytest.raises(BufferError, match="cast from object to float32 takes a copy"):
        convert(table.to_numpy(), "numpy", dtype="float32", copy=False)


def test_a_sparse_matrix_with_no_array_of_values(sparse):
    matrix = sparse.dok_array(BASE)
    assert convert(matrix, "numpy", device="cpu") is matrix and convert(BASE, matrix) is BASE


def test_a_csr_vector_is_refused_for_torch(torch, sparse):
    with pytest.raises(BufferError, match=r"no CSR vector. Pass its tocoo\(\)"):
        convert(sparse.csr_array(BASE[1]), "torch")
