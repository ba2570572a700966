"""`interop check` and `--safe` on real programs, racy and correct."""

import json
import re
from xml.etree import ElementTree

import pytest
from support import notebooks, process, sim
from support.checking import LATCHES, PROGRAMS, check
from support.marks import Marked

pytestmark = pytest.mark.children
RACES, ORDINARY = PROGRAMS / "races.py", PROGRAMS / "ordinary.py"
MARKED = Marked(RACES)
HAND_OVERS = [name for name, (_, marks) in MARKED.programs.items() if "handed over" in marks]
findings_in = MARKED.findings_in


def test_each_race_is_named_at_its_lines_with_no_latch_to_provoke_it():
    result = check(RACES, "racy")
    print(result.stderr)
    assert (result.status, result.returncode) == (0, 1)
    assert len(MARKED.programs) >= 20 and MARKED.missed(result.certain) == []
    assert any(json.loads(result.stdout).values())
    for name in HAND_OVERS:
        has_moved = name == "record_stream_on_an_import"
        advice = "to_torch(stream=stream)" if has_moved else "interop run --safe"
        assert any(advice in found["fix"] for found in findings_in(name, result.certain)), name


@pytest.mark.control
def test_control_each_race_corrupts_under_a_latch():
    result = process.python(RACES, "racy", "held", **LATCHES)
    assert not result.returncode, result.stderr
    assert [name for name, right in json.loads(result.stdout).items() if right] == []


def test_each_corrected_twin_is_right_and_silent():
    result = check("--strict", RACES, "fixed", "held", **LATCHES)
    assert not result.returncode and not result.findings, result.stderr
    assert json.loads(result.stdout) == dict.fromkeys(MARKED.programs, True)


def test_safe_ends_each_race_of_a_hand_over():
    safely = ["-m", "interop", "run", "--safe", RACES, "racy", "held"]
    result = check(*safely, **LATCHES)
    print(result.stderr)
    assert not result.status
    right = json.loads(result.stdout)
    assert [name for name in HAND_OVERS if not right[name]] == []
    silent = [name for name in MARKED.programs if not findings_in(name, result.findings)]
    assert silent == HAND_OVERS


@pytest.mark.parametrize(
    "name",
    [
        "transformers_training_and_generate",
        "lightning_with_a_pinned_loader",
        "compiled_with_graphs",
        "torch_on_several_streams",
        "cupy_fft_and_sparse",
        "jax_training",
        "cudnn_on_its_own_streams",
        "graphs_with_dropout",
        "compiled_graphs_with_ever_new_weights",
        "jax_computes_on_the_host",
        "a_torch_module_as_diffraxs_vector_field",
    ],
)
def test_no_false_alarm(name):
    result = check(ORDINARY, name, TORCHINDUCTOR_COMPILE_THREADS="1")
    print(result.stderr)
    assert not result.returncode and not result.findings
    assert result.launches > 50
    assert all(re.search("JAX's pool|the host's use of", what) for what in result.unseen)


@pytest.mark.parametrize("ranks", [1, 2])
def test_no_false_alarm_in_ddp_under_torchrun(ranks):
    result = check("torchrun", "--standalone", f"--nproc-per-node={ranks}", ORDINARY, "ddp")
    print(result.stderr)
    assert not result.returncode and not result.findings
    assert result.processes == ranks


MENDED = {
    "written on one stream, handed over under another": (
        """
t = torch.zeros(N, device="cuda")
torch.cuda.synchronize()
with torch.cuda.stream(side):
    t += 1
FIX
cupy.asarray(t).sum()""",
        "have its stream wait for the other",
        "cupy.cuda.get_current_stream().wait_event(cupy.cuda.Stream.from_external(side).record())",
        {},
    ),
    "an asynchronous collective": (
        """
store = torch.distributed.HashStore()
torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1)
whole, part = torch.zeros(2, N, device="cuda")
work = torch.distributed.all_gather_into_tensor(whole, part, async_op=True)
FIX
whole.sum()
torch.distributed.destroy_process_group()""",
        "call work.wait()",
        "work.wait()",
        {},
    ),
    "cudaMallocAsync": (
        """
t = torch.ones(N, device="cuda")
torch.cuda.synchronize()
with torch.cuda.stream(side):
    total = t.sum()
FIX
del t""",
        "call tensor.record_stream(stream)",
        "t.record_stream(side)",
        {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"},
    ),
}


@pytest.mark.parametrize("name", MENDED)
def test_the_fix_ends_the_race(name):
    program, advice, fix, variables = MENDED[name]
    program = f"import cupy, torch\nN, side = 1 << 16, torch.cuda.Stream(){program}"
    racy, mended = (check("--", "-c", program.replace("FIX", it), **variables) for it in ("", fix))
    assert racy.certain and all(advice in found["fix"] for found in racy.certain), racy.stderr
    assert not mended.returncode and not mended.findings, mended.stderr


def test_a_loop_of_short_lived_cupy_streams_has_only_possible_races():
    program = """import cupy
for _ in range(50):
    with cupy.cuda.Stream(non_blocking=True):
        cupy.ones(1 << 16).sum()"""
    result = check("--", "-c", program)
    assert not result.returncode and result.findings, result.stderr
    assert all("a new stream has its handle" in found["fix"] for found in result.findings)


def test_a_race_in_compiled_code_is_at_the_programs_line(tmp_path):
    (tmp_path / "script.py").write_text("""import torch
double = torch.compile(lambda x: x * 2)
x = double(torch.ones(1 << 16, device="cuda"))
torch.cuda.synchronize()
with torch.cuda.stream(torch.cuda.Stream()):
    double(x)
x.zero_()""")
    (found,) = check(tmp_path / "script.py", TORCHINDUCTOR_COMPILE_THREADS="1").certain
    site = found["earlier"]["site"]
    assert site["file"] == site["inner"]["file"] == str(tmp_path / "script.py")


@pytest.mark.parametrize("name", [name for name in notebooks.NAMES if "check" not in name])
def test_the_notebooks_race_only_where_they_mean_to(name):
    result = check("--", "-c", f"from support import notebooks; notebooks.execute({name!r})")
    print(result.stderr)
    assert not result.status and result.launches
    assert bool(result.certain) == (name == "1-wrap-cupy")
    assert all((found["hand_over"] or {}).get("producer") for found in result.certain)


def test_memory_is_flat_over_a_million_launches():
    result = check(ORDINARY, "a_million_launches")
    print(result.stdout, result.stderr)
    assert not result.returncode and result.launches > 1_100_000
    assert int(result.stdout) < 2 << 20


def test_the_race_matrix_fails_in_its_controls_alone(tmp_path):
    options = ["-p", "interop_pytest", "--interop-strict", "-p", "no:cacheprovider", "--tb=short"]
    matrix = sim.ROOT / "tests" / "gpu" / "test_races.py"
    result = process.python(
        "-m", "pytest", *options, "--junitxml", tmp_path / "x", matrix, **LATCHES
    )
    verdicts = {
        case.get("name"): "".join(child.text for child in case if child.tag in ("failure", "error"))
        for case in ElementTree.parse(tmp_path / "x").iter("testcase")
    }
    print(result.stdout[-200:])
    assert len(verdicts) > 500
    for name, text in verdicts.items():
        if bool(text) != ("control" in name):
            print(name, text)
    assert [name for name, text in verdicts.items() if bool(text) != ("control" in name)] == []
    assert all(
        re.match("interop check: (Early|Unordered|Possible)", text)
        for text in filter(None, verdicts.values())
    )


def test_it_starts_no_cuda_and_says_when_torchs_profiler_ran():
    program = """
import os
os.environ["CUDA_VISIBLE_DEVICES"] = ""
import torch
if not os.fork():
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    with torch.profiler.profile():
        torch.ones(4, device="cuda").sum().item()
    os._exit(0)
assert not os.wait()[1] and not torch.cuda.is_available()
"""
    result = check("--", "-c", program)
    assert not result.returncode and result.launches, result.stderr
    assert any("profiler" in what for what in result.unseen)
