"""What the checker reads from a kernel's PTX and from its signature."""

import pytest
from support import process, sim
from support.ptx import compile_kernels

from interop._check import ptx
from interop._check.roles import Kind

SIGNATURE = "float* a, float* b, int* c, long n"
# For a, b and c: read, written, unknown or unused, and a star if the place comes from memory.
BODIES = {
    "a[i] = b[i];": "w r -",
    "if (i < n) a[i] += 1;": "w - -",
    "for (; i < n; i += 256) a[i] = b[i * n] + c[0];": "w r r",
    "a[c[i]] = b[i];": "w* r r",
    "a[i] = b[c[i]];": "w r* r",
    "(n ? a : b)[i] = c[i];": "w w r",
    "((float4*)a)[i] = __ldg((float4*)b + i);": "w r -",
    "__shared__ float s[9]; s[i] = b[i]; __syncthreads(); a[i] = s[8 - i];": "w r -",
    "atomicAdd(a, b[i]);": "? r -",
    "while (!*(volatile int*)c); a[i] = 1;": "w - ?",
    "*(float**)a = b;": "w ? -",
    "elsewhere(a); b[i] = *c;": "? w r",
    "*(float*)((size_t)a ^ n) = b[i];": "? r -",
    "if (b) a[i] = 1;": "w - -",
}


def letters(role):
    return "-" if role.kind == Kind.NUMBER else "?rw"[role.effect.value] + "*" * role.is_indirect


@pytest.mark.parametrize("options", [(), ("-lineinfo",)])
def test_pointers_are_followed_to_their_loads_and_stores(options):
    source = "__device__ __noinline__ void elsewhere(float* p) { *p = 0; }\n"
    for number, body in enumerate(BODIES):
        source += f'extern "C" __global__ void k{number}({SIGNATURE}) '
        source += f"{{ long i = threadIdx.x; {body} }}\n"
    text, _ = compile_kernels("compute_80", *options, source=source)
    found = {
        body: " ".join(map(letters, ptx.roles(text, f"k{number}")[:3]))
        for number, body in enumerate(BODIES)
    }
    assert found == BODIES and len(ptx.entries(text)) == len(BODIES)


def test_floats_are_no_offsets_and_a_struct_stays_opaque():
    source = (
        'struct S { float* p; }; extern "C" __global__ void k(S s, float x, int n) { s.p[n] = x; }'
    )
    text, _ = compile_kernels(source=source)
    assert [role.kind for role in ptx.roles(text, "k")] == [Kind.OPAQUE, Kind.OTHER, Kind.OPAQUE]
    with pytest.raises(ValueError, match="has no kernel other"):
        ptx.roles(text, "other")


CUPYS = """
    extern "C" __global__ void add(const CArray<float, 2, 0, 1> _raw_in0, const float in1,
        const CArray<long long, 1, 1, 1> table, CArray<double, 0, 1, 1> _raw_out0,
        CIndexer<2, 1> _ind) {}
    // __global__ void gone(int n) {}
    __global__ void raw(const int* __restrict__ a, int* const b, int n) {}
"""


@pytest.mark.children
def test_cupys_signatures():
    program = f"""
        from interop.adapters.cupy.check.kernels import declared_roles
        for name, roles in declared_roles({CUPYS!r}):
            print(name)
            for r in roles:
                print(r.kind.name, r.effect.name, r.ndim, r.itemsize, int(r.is_whole), sep=":")
    """
    assert process.run(program, PYTHONPATH=str(sim.ROOT / "tests/support/models")).split() == [
        *("add", "POINTER:reads:2:4:1", "OTHER:unknown:-1:1:0", "POINTER:reads:1:8:0"),
        *("POINTER:writes:0:8:1", "OTHER:unknown:-1:1:0"),
        *("raw", "POINTER:reads:-1:1:0", "POINTER:unknown:-1:1:0", "OPAQUE:unknown:-1:1:0"),
    ]


@pytest.mark.children
def test_reading_a_raw_kernel_leaves_the_programs_encoding_alone():
    program = """
        import ctypes, locale
        from unittest import mock
        from interop.adapters.cupy.check import kernels

        def compile_as_nvrtc_does(*_):
            libc = ctypes.CDLL(None)
            libc.newlocale.restype = ctypes.c_void_p
            libc.uselocale(ctypes.c_void_p(libc.newlocale(1 << locale.LC_CTYPE, b"C", None)))
            print(locale.getencoding())

        nvrtc = mock.Mock(compileProgram=compile_as_nvrtc_does, getPTX=lambda _: b".entry k() {}")
        with mock.patch.object(kernels.private.nvrtc, "get", lambda: nvrtc):
            print(*kernels.roles_in("", (), ()), locale.getencoding())
    """
    output = process.run(
        program, PYTHONPATH=str(sim.ROOT / "tests/support/models"), LC_ALL="C.UTF-8"
    )
    assert output.split() == ["ANSI_X3.4-1968", "k", "UTF-8"]
