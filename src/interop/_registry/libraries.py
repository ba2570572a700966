"""The one list of the libraries that have an adapter of ours. This imports none of them."""

from typing import NamedTuple

HOME = "interop.adapters"
"""The package of our adapters, and the group of entry points for other people's."""
NUMBA_FLAVOURS = {"numba_cuda": "numba.cuda", "numba_cuda_mlir": "numba_cuda_mlir.numba_cuda"}
"""numba-cuda and its successor: the package that is installed, and where its classes are."""


class Library(NamedTuple):
    """What is known of a library before its adapter is imported."""

    name: str
    title: str
    packages: tuple[str, ...]
    """Once the program has imported one of these, the library is in use."""
    distributions: tuple[tuple[str, ...], ...]
    """The names that pip knows. Those in one tuple are builds of the same thing."""
    extra: str | None = None
    installed_as: tuple[str, ...] = ()
    """The packages of which one must be installed, if not `packages`."""
    helpers: tuple[str, ...] = ()
    """Other packages that define types of its."""
    companions: tuple[str, ...] = ()
    """Other packages through which its operations pass."""
    sparse_package: str | None = None
    """The package whose sparse matrices are made of its arrays."""
    alias: str | None = None
    """What programs import it as."""
    has_arrays: bool = True
    is_on_gpu: bool = True
    has_allocator: bool = True
    """Whether it allocates on a GPU in one place, which can be replaced."""
    has_operations: bool = False
    """Whether it computes on the GPU by itself, and can capture graphs."""

    @property
    def home(self) -> str:
        return f"{HOME}.{self.name}"


_ALL = (
    Library(
        "cupy",
        "CuPy",
        ("cupy",),
        (("cupy-cuda13x", "cupy-cuda12x", "cupy"),),
        "cupy-cu13",
        companions=("cupyx",),
        sparse_package="cupyx",
        alias="cp",
        has_operations=True,
    ),
    Library(
        "torch",
        "torch",
        ("torch",),
        (("torch",),),
        "torch",
        companions=("triton",),
        has_operations=True,
    ),
    Library(
        "numba",
        "Numba",
        ("numba", *NUMBA_FLAVOURS),
        (("numba",), ("numba-cuda",), ("numba-cuda-mlir",)),
        "numba-cu13",
        installed_as=(*NUMBA_FLAVOURS,),
    ),
    Library(
        "jax",
        "JAX",
        ("jax",),
        (("jax",),),
        "jax-cu13",
        helpers=("jaxlib",),
        alias="jnp",
        has_operations=True,
    ),
    Library(
        "numpy",
        "NumPy",
        ("numpy",),
        (("numpy",),),
        sparse_package="scipy",
        is_on_gpu=False,
        has_allocator=False,
    ),
    Library("rmm", "RMM", ("rmm",), (("rmm-cu13", "rmm-cu12", "rmm"),), has_arrays=False),
    Library(
        "cuda_core",
        "cuda.core",
        ("cuda.core",),
        (("cuda-core",),),
        has_arrays=False,
        has_allocator=False,
    ),
)
LIBRARIES = {library.name: library for library in _ALL}
WITH_OPERATIONS = tuple(library.name for library in _ALL if library.has_operations)


def packages_of(library: Library) -> tuple[str, ...]:
    """Lists the packages whose frames are the library's, and not the program's."""
    return library.packages + library.helpers + library.companions
