"""The checker in a running process, and `--provoke`, with the real libraries."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import process
from support.checking import LATCHES, PROGRAMS, check
from support.marks import Marked

pytestmark = pytest.mark.children

START = """
import cupy, interop, pytest, torch
side, stream = torch.cuda.Stream(), cupy.cuda.Stream(non_blocking=True)
def kinds(work):
    torch.cuda.synchronize()
    with pytest.raises(interop.RaceError) as raised, interop.check():
        work()
    return [found["kind"] for found in raised.value.findings]
"""


def test_a_block_sees_arrays_and_kernels_from_before_it():
    program = """
def reuse_a_tensor():
    with torch.cuda.stream(side):
        tensors[0].sum()
    assert tensors.pop().data_ptr() == torch.zeros(1 << 20, device="cuda").data_ptr()
def reuse_an_array():
    with stream:
        arrays[0] * 2
    assert arrays.pop().data.ptr == cupy.zeros(1 << 20, "float32").data.ptr
def update_under_a_reader():
    with stream:
        kept * 2
    kept.__imul__(2)
def read_a_download():
    host.copy_(source, non_blocking=True)
    host[1 << 19].item()
kept, source = cupy.ones(1 << 20, "float32"), torch.ones(1 << 20, device="cuda")
host = torch.zeros(1 << 20).pin_memory()
for _ in range(2):
    tensors, arrays = [source * 2], [kept * 2]
    assert kinds(update_under_a_reader) == ["unordered access"]
    assert kinds(read_a_download) == ["host access"]
    assert kinds(reuse_a_tensor) == ["early reuse"]
    assert kinds(reuse_an_array) == ["early reuse"]
"""
    process.run(START + program, quiet=False)


@pytest.mark.parametrize(
    "settings", ["backend:native", "backend:cudaMallocAsync", "expandable_segments:True"]
)
def test_a_block_in_the_middle_of_training_is_silent_and_the_profiler_works_after_it(settings):
    program = """
from support.transformer import Trainer
trainer = Trainer()
for _ in range(2):
    trainer.epoch()
    with interop.check(strict=True) as result:
        trainer.epoch()
    assert "no GPU work" not in str(result)
with torch.profiler.profile() as profile:
    trainer.epoch()
assert any(event.device_type.name == "CUDA" for event in profile.events())
"""
    process.run(START + program, quiet=False, PYTORCH_CUDA_ALLOC_CONF=settings)


def test_blocks_and_torchs_profiler_take_turns_and_a_block_works_inside_it():
    program = """
x = torch.ones(1 << 20, device="cuda")
def race():
    with torch.cuda.stream(side):
        x.add_(1)
    x.sum()
def has_kernels(work):
    with torch.profiler.profile() as profile:
        work()
    return any(event.device_type.name == "CUDA" for event in profile.events())
for _ in range(2):
    assert has_kernels(x.sum)
    assert kinds(race) == ["unordered access"]
assert has_kernels(lambda: (print(kinds(race)), x.sum()))
"""
    assert process.run(START + program, quiet=False) == "['unordered access']\n"


def test_many_blocks_beside_busy_threads():
    program = """
import threading
def work():
    with torch.cuda.stream(torch.cuda.Stream()):
        while not is_over:
            torch.ones(64, device="cuda").sum().item()
with interop.check():
    is_over, threads = False, [threading.Thread(target=work) for _ in range(4)]
[thread.start() for thread in threads]
try:
    for _ in range(20):
        with interop.check():
            torch.ones(64, device="cuda").sum().item()
finally:
    is_over = True
"""
    process.run(START + program, quiet=False)


def test_a_block_sees_a_small_pinned_block_that_torch_had_cached():
    program = """
def read_a_download():
    source.to("cpu", non_blocking=True).numpy()[0]
for size in (1, 200, 1 << 18):
    source = torch.ones(size, device="cuda")
    read_a_download()
    assert kinds(read_a_download) == ["host access"]
"""
    process.run(START + program, quiet=False)


def test_cupys_arrays_that_outlive_its_modules_are_freed_in_silence():
    program = "import cupy, sys; sys.kept = [cupy.ones(4) for _ in range(3)]; cupy.kept = sys.kept"
    result = check("--", "-c", program)
    assert not result.returncode and "Error" not in result.stderr, result.stderr


@pytest.mark.parametrize("name", ["torch_async_save", "torchvision_decode_jpeg"])
def test_a_race_in_a_released_package_bites_on_a_busy_gpu(name):
    racy, mended = (check(PROGRAMS / "released.py", name, *words) for words in ([], ["mended"]))
    print(racy.stdout, racy.stderr, mended.stderr)
    assert racy.certain and int(racy.stdout)
    assert not mended.certain and not int(mended.stdout)


def provoked(folder, *program, twin):
    """What the checker found; and the output of the program and of its twin, when provoked."""
    report = folder / "races.json"
    process.python("-m", "interop", "check", "--json", report, *program)
    words = ["-m", "interop", "run", "--provoke", report, program[0]]

    def run(arguments):
        return process.python(*words, *arguments, **LATCHES)

    with ThreadPoolExecutor() as both:  # each takes long to load every kernel
        runs = list(both.map(run, (program[1:], twin)))
    for each in runs:
        assert each.stdout, each.stderr
    return json.loads(report.read_text())["findings"], *(json.loads(it.stdout) for it in runs)


def test_four_in_five_reported_races_bite_when_provoked_and_no_twin_does(tmp_path):
    reported = Marked(PROGRAMS / "reported.py")
    _, racy, twins = provoked(tmp_path, reported.path, "racy", twin=["fixed"])
    spared = [name for name, is_right in racy.items() if is_right]
    print("not provoked:", spared)
    assert len(spared) <= len(reported.programs) // 5
    assert twins == dict.fromkeys(reported.programs, True)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("transformers_offloaded_cache", "transformers/cache_utils.py"),
        ("pyg_prefetch_loader", "torch_geometric/loader/prefetch.py"),
        ("timm_prefetch_loader", "timm/data/loader.py"),
    ],
)
def test_a_race_in_a_released_package_is_found_there_and_bites(tmp_path, name, file):
    findings, wrong, when_mended = provoked(
        tmp_path, PROGRAMS / "released.py", name, twin=[name, "mended"]
    )
    places = [found["later"]["site"]["inner"]["file"] for found in findings if found["certain"]]
    assert any(place.endswith(file) for place in places)
    assert wrong and not when_mended
