"""torch's own queue between processes, under the checker and under --safe."""

import pytest
from support import checking, process

pytestmark = pytest.mark.children
PROGRAM = checking.PROGRAMS / "torch_queue.py"
QUEUES = {"CUDA_DEVICE_MAX_CONNECTIONS": "8"}
LINES = {
    "early": {"the write", "the read"},
    "refill": {"the read", "the refill"},
    "reuse": {"the read", "the reuse"},
}


def marks(finding):
    lines = PROGRAM.read_text().splitlines()
    sites = (finding[use]["site"] for use in ("earlier", "later"))
    return {lines[site["line"] - 1].rpartition("  # ")[2] for site in sites}


@pytest.mark.parametrize("case", LINES)
def test_each_race_corrupts_and_is_found_at_its_line_in_each_process(case):
    result = checking.check(PROGRAM, case, **QUEUES)
    assert LINES[case] in [*map(marks, result.certain)], result.stderr
    assert int(result.stdout) > 0


@pytest.mark.parametrize("case", LINES)
def test_each_twin_is_right_and_silent(case):
    result = checking.check(PROGRAM, case, "right", **QUEUES)
    assert (result.status, result.stdout, result.findings) == (0, "0\n", []), result.stderr


def test_safe_keeps_a_received_tensor_for_a_reader_on_another_stream():
    result = process.python("-m", "interop", "run", "--safe", PROGRAM, "reuse", **QUEUES)
    assert (result.returncode, result.stdout) == (0, "0\n"), result.stderr


SHORT_LIVED = """
import torch, torch.multiprocessing as multiprocessing

def receive(queue):
    global kept
    kept = queue.get()
    queue.get().add_(1)

if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    (receiver := context.Process(target=receive, args=[queue := context.SimpleQueue()])).start()
    for _ in range(2):
        queue.put(torch.zeros(1024, device="cuda"))
    receiver.join(), torch.cuda.ipc_collect()
    assert receiver.exitcode == 0
    print(torch.cuda.memory_allocated())
"""


def test_under_safe_a_receiver_that_ends_gives_back_what_it_does_without(tmp_path):
    (program := tmp_path / "program.py").write_text(SHORT_LIVED)
    plain, safe = process.python(program), process.python("-m", "interop", "run", "--safe", program)
    assert safe.stdout == plain.stdout and int(plain.stdout) < 8192, safe.stderr + plain.stderr


HANDED_OVER = """
import sys, torch, torch.multiprocessing as multiprocessing

def receive(queue, way):
    import cupy, interop
    from support import cuda
    cuda.prepare()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        tensor = queue.get()
        array = cupy.from_dlpack(tensor) if way == "plain" else interop.convert(tensor, "cupy")
        cuda.Latch(stream.ptr, patience=1)

if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    for way in ("plain", "convert"):
        queue = context.SimpleQueue()
        (receiver := context.Process(target=receive, args=[queue, way])).start()
        queue.put(torch.zeros(1024, device="cuda"))
        receiver.join(), torch.cuda.ipc_collect()
        print(receiver.exitcode, torch.cuda.memory_allocated())
"""


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_receiver_that_ends_gives_back_what_is_still_held_for_a_consumer(method, tmp_path):
    (program := tmp_path / "program.py").write_text(HANDED_OVER)
    result = process.python(program, method, **QUEUES)
    assert result.stdout == "0 0\n0 0\n", result.stderr
