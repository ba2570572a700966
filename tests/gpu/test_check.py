"""`interop check` and `--safe` on real programs, racy and correct."""

import ast
import json
import re
from xml.etree import ElementTree

import pytest
from support import notebooks, process, sim
from support.checking import PROGRAMS, check

pytestmark = pytest.mark.children
RACES, ORDINARY = PROGRAMS / "races.py", PROGRAMS / "ordinary.py"
LATCHES = {"CUDA_DEVICE_MAX_CONNECTIONS": "32"}


def marked_lines():
    """For each program: its lines, the line of each mark, and the kind of its race."""
    source = RACES.read_text()
    for node in ast.parse(source).body:
        if "program" in map(ast.unparse, getattr(node, "decorator_list", [])):
            lines, marks = range(node.lineno, node.end_lineno + 1), {}
            for line in lines:
                for mark in filter(
                    None, source.splitlines()[line - 1].partition("  # ")[2].split(", ")
                ):
                    marks[mark.partition(":")[0]] = line
                    marks["kind"] = mark.partition(": ")[2] or marks.get("kind")
            yield node.name, (lines, marks)


MARKED = dict(marked_lines())
HAND_OVERS = [name for name, (_, marks) in MARKED.items() if "handed over" in marks]


def findings_in(name, findings):
    return [found for found in findings if found["later"]["site"]["line"] in MARKED[name][0]]


def named_lines(finding):
    sites = {
        "allocated": finding["earlier"]["block"]["allocated"],
        "handed over": (finding["hand_over"] or {}).get("site"),
        "first": finding["earlier"]["site"],
        "then": finding["later"]["site"],
    }
    lines = {
        mark: site["line"] for mark, site in sites.items() if site and site["file"] == str(RACES)
    }
    return lines | {"kind": finding["kind"]}


def test_each_race_is_named_at_its_lines_with_no_latch_to_provoke_it():
    result = check(RACES, "racy")
    print(result.stderr)
    assert (result.status, result.returncode) == (0, 1)
    assert len(MARKED) >= 20
    missed = {}
    for name, (_, marks) in MARKED.items():
        named = [named_lines(found) for found in findings_in(name, result.certain)]
        if not any(marks.items() <= lines.items() for lines in named):
            missed[name] = marks, named
    assert not missed
    assert any(json.loads(result.stdout).values())
    for name in HAND_OVERS:
        assert any(
            "interop run --safe" in found["fix"] for found in findings_in(name, result.certain)
        )


@pytest.mark.control
def test_control_each_race_corrupts_under_a_latch():
    result = process.python(RACES, "racy", "held", **LATCHES)
    assert not result.returncode, result.stderr
    assert [name for name, right in json.loads(result.stdout).items() if right] == []


def test_each_corrected_twin_is_right_and_silent():
    result = check("--strict", RACES, "fixed", "held", **LATCHES)
    assert not result.returncode and not result.findings, result.stderr
    assert json.loads(result.stdout) == dict.fromkeys(MARKED, True)


def test_safe_ends_each_race_of_a_hand_over():
    safely = ["-m", "interop", "run", "--safe", RACES, "racy", "held"]
    result = check(*safely, **LATCHES)
    print(result.stderr)
    assert not result.status
    right = json.loads(result.stdout)
    assert [name for name in HAND_OVERS if not right[name]] == []
    assert [name for name in MARKED if not findings_in(name, result.findings)] == HAND_OVERS


@pytest.mark.parametrize(
    "name",
    [
        "transformers_training_and_generate",
        "lightning_with_a_pinned_loader",
        "compiled_with_graphs",
        "torch_on_several_streams",
        "cupy_fft_and_sparse",
        "jax_training",
    ],
)
def test_no_false_alarm(name):
    result = check(ORDINARY, name, TORCHINDUCTOR_COMPILE_THREADS="1")
    print(result.stderr)
    assert not result.returncode and not result.findings
    assert result.launches > 50 and all("JAX's pool" in what for what in result.unseen)


@pytest.mark.parametrize("ranks", [1, 2])
def test_no_false_alarm_in_ddp_under_torchrun(ranks):
    result = check("torchrun", "--standalone", f"--nproc-per-node={ranks}", ORDINARY, "ddp")
    print(result.stderr)
    assert not result.returncode and not result.findings
    assert result.processes == ranks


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


def test_it_says_when_a_profiler_has_cupti():
    program = """
        import tempfile, torch, pytest
        from interop._check import process
        with torch.profiler.profile():
            torch.ones(4, device="cuda")
            with pytest.raises(process.CannotCheckError, match="a profiler already has it"):
                process.start(tempfile.gettempdir())
    """
    process.run(program, quiet=False)
