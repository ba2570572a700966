"""convert() changes no value unasked, and shares nothing that could change one."""

import mmap

import ml_dtypes
import numpy
import pytest
from support import process

import interop
from interop import _native, convert
from interop._util import quota

KINDS = "bool uint8 int8 int16 int64 float16 float64 complex64"
BATCH = {name: numpy.ones(2, name) for name in KINDS.split()}


@pytest.mark.parametrize("to", ["numpy", "interop", "torch"])
@pytest.mark.parametrize(
    ("dtype", "cast"),
    [
        ("float32", "uint8 int8 float16 float64"),
        (ml_dtypes.bfloat16, "uint8 int8 float16 float64"),
        ("int32", "uint8 int8 int16 int64"),
        ("complex128", "uint8 int8 float16 float64 complex64"),
        ({"int16": "float32", bool: "float32"}, "bool int16"),
    ],
)
def test_which_arrays_of_a_container_a_dtype_is_for(to, dtype, cast):
    pytest.importorskip(to)
    wanted = numpy.dtype("float32" if isinstance(dtype, dict) else dtype)
    for batch in (BATCH, convert(BATCH, to)):
        for name, array in convert(batch, to, dtype=dtype).items():
            values = interop.wrap(array).to_numpy()
            assert values.dtype == (wanted if name in cast.split() else name)
            assert values.tolist() == [1, 1]


@pytest.mark.parametrize("source", ["numpy", "torch", "interop"])
@pytest.mark.parametrize("own", ["int64", "uint16", "uint32", "uint64"])
def test_a_containers_integers_must_fit_but_one_array_is_cast_as_told(source, own):
    pytest.importorskip(source)
    fits, wide = (convert(numpy.array([0, top], own), source) for top in (127, 128))
    for to in (source, "numpy"):
        assert interop.wrap(convert([fits], to, dtype="int8")[0]).tobytes() == b"\0\x7f"
        with pytest.raises(ValueError, match=r"data\[1\]: its value 128 does not fit in int8"):
            convert([fits, wide], to, dtype="int8")
        assert interop.wrap(convert(wide, to, dtype="int8")).tobytes() == b"\0\x80"


def test_a_dtype_that_picks_no_arrays_of_a_container_is_refused():
    with pytest.raises(ValueError, match="dtype=bool does not say which arrays"):
        convert(BATCH, "numpy", dtype=bool)


def test_jax_refuses_integers_that_it_would_wrap(jax, torch):
    for big in (numpy.array([1_700_000_000_000]), torch.tensor([-(1 << 31) - 1])):
        for dtype in (None, "int64"):
            with pytest.raises(ValueError, match="does not fit in int32"):
                convert(big, "jax", dtype=dtype)
    with pytest.raises(ValueError, match="4294967296 does not fit in uint32"):
        convert(numpy.uint64([1 << 32]), "jax")
    with pytest.raises(ValueError, match="does not fit in int32"):
        convert(numpy.float32([1e12]), "jax", dtype="int64")
    assert convert(numpy.zeros((0, 2), "int64"), "jax").shape == (0, 2)


@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_a_gradient_is_not_dropped(torch):
    weight = torch.ones(2, requires_grad=True)
    with pytest.raises(BufferError, match=r'data\["y"\]: .*detach.*bridge'):
        convert({"x": weight, "y": weight * 2}, "interop")
    computed = weight * 2
    with torch.no_grad():
        assert convert(computed, "interop").handle == computed.data_ptr()
    assert convert(computed, "numpy").tolist() == [2, 2]


def test_read_only_memory_is_copied_for_a_library_that_would_write(torch, tmp_path):
    (path := tmp_path / "rows").write_bytes(bytes(mmap.PAGESIZE))
    rows = numpy.memmap(path, mode="r")
    assert convert(rows, "torch").add_(1).all() and not rows.any()
    assert convert(rows, "torch", copy=False).data_ptr() == rows.ctypes.data
    assert convert(rows, "interop").handle == rows.ctypes.data


@pytest.mark.parametrize("size", [16, 1 << 20])
def test_jax_and_its_source_never_change_each_other(jax, torch, size):
    source = torch.ones(size)
    array = convert(source, "jax")
    source.fill_(9)
    convert(array, "torch").fill_(5)
    assert array.max() == 1 and not array.committed
    jax.jit(lambda x: x * 0, donate_argnums=0)(convert(source, "jax")).block_until_ready()
    assert source.min() == 9
    assert convert(source, "jax", copy=False).unsafe_buffer_pointer() == source.data_ptr()
    assert not convert(source, "jax", copy=False).committed
    assert convert(source, "jax", device="cpu").committed


def test_a_copy_is_an_ordinary_tensor(torch):
    source = torch.ones(2, 3)
    for tensor in (
        convert(source.numpy().T, "torch", copy=True),
        convert(numpy.ones(4)[::-1], "torch"),
    ):
        assert tensor.resize_(100).share_memory_().is_shared()
    other = torch.ones(4)
    convert([other, torch.ones(2)], "numpy", copy=True)
    assert len(other.resize_(100)) == 100


@pytest.mark.parametrize("to", ["torch", "jax"])
@pytest.mark.parametrize(
    "odd", [numpy.array(["007"]), numpy.array([b"a"]), numpy.array([None]), numpy.zeros(1, "M8[s]")]
)
def test_what_is_no_number_passes_through_a_container(to, odd):
    pytest.importorskip(to)
    assert convert([odd], to, dtype="float32")[0] is odd
    copied = convert([odd], to, copy=True)[0]
    assert copied is not odd and copied.tolist() == odd.tolist()
    with pytest.raises((BufferError, TypeError)) as raised:
        convert(odd, to)
    assert "dtype=" not in str(raised.value)


def test_arrow_arrays(torch):
    arrow = pytest.importorskip("pyarrow")
    numbers = arrow.array([1, 2])
    batch = convert([arrow.array([True, False]), arrow.array([1.5, None]), numbers], "torch")
    assert batch[0].tolist() == [True, False] and batch[1].isnan().tolist() == [False, True]
    assert batch[2].zero_().tolist() == [0, 0] and numbers.to_pylist() == [1, 2]


def test_an_array_like_over_another_librarys_array(torch):
    class Labelled:
        data, shape = torch.ones(2), (2,)

        def __array__(self):
            raise TypeError("no implicit conversion")

    assert convert(Labelled(), "interop").handle == Labelled.data.data_ptr()


def test_places_that_are_mistakes(torch):
    with pytest.raises(ValueError, match="on the device 'meta'"):
        convert(BATCH, torch.ones(1, device="meta"))
    with pytest.raises(ValueError, match="is a device"):
        convert(BATCH, torch.device("cpu"))
    with pytest.raises(TypeError, match="is a dtype"):
        convert(BATCH, torch.float32)


@pytest.mark.children
@pytest.mark.usefixtures("jax")
def test_a_sharding_as_the_device():
    program = """
        import jax, numpy, pytest
        from jax.sharding import Mesh, NamedSharding, PartitionSpec, SingleDeviceSharding
        from interop import convert
        first, second = jax.devices()
        alone = NamedSharding(Mesh([second], "x"), PartitionSpec())
        for sharding in (SingleDeviceSharding(second), alone):
            assert convert(numpy.ones(2), "jax", device=sharding).sharding == sharding
        with jax.default_device(second):
            assert convert(numpy.ones(2), "jax").device == second
        wide = NamedSharding(Mesh([first, second], "x"), PartitionSpec("x"))
        for options in ({"to": "jax", "device": wide}, {"to": jax.device_put(numpy.ones(2), wide)}):
            with pytest.raises(ValueError, match="sharding .* has 2 devices"):
                convert(numpy.ones(2), **options)
    """
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    process.run(program, gpu=False, quiet=False, **flags)


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1),
        ("0::/a/b", {"a/cpu.max": "100000 100000", "a/b/cpu.max": "max 100000"}, 1),
        ("3:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": "5000", "cpu/cpu.cfs_period_us": "10000"}, 1),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "10000"}, None),
        ("0::/", {"cpu.max": "max 100000"}, None),
    ],
)
def test_the_copying_threads_heed_a_cpu_quota(tmp_path, groups, files, cores):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    quota.heed_cpu_quota(str(tmp_path / "nothing"))
    free = _native.copy_threads()
    try:
        quota.heed_cpu_quota(str(tmp_path))
        assert _native.copy_threads() == (cores or free)
    finally:
        quota.heed_cpu_quota()
