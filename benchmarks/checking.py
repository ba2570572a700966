"""What `interop check` and protect() cost."""

from timing import children_in_turn, row

TRAINER = """
import json, sys, time, torch
from support.transformer import Trainer
trainers = Trainer(), Trainer(width=512, layers=4, batch=32, longest=512)
for _ in sys.stdin:
    steps = []
    for trainer in trainers:
        start = time.perf_counter()
        trainer.epoch()
        steps.append((time.perf_counter() - start) / len(trainer.batches) * 1e3)
    print(json.dumps(steps), flush=True)
"""
LOADING = """
import json, sys, time, torch
from support.transformer import Trainer
trainer, rows = Trainer(), torch.randint(256, (192, 64))
loader = torch.utils.data.DataLoader(
    rows, 8, num_workers=2, pin_memory=True, persistent_workers=True
)
for _ in sys.stdin:
    start = time.perf_counter()
    for batch in loader:
        trainer.step(batch.cuda(non_blocking=True)).item()
    print(json.dumps([(time.perf_counter() - start) / len(loader) * 1e3]), flush=True)
"""
HAND_OVERS = {
    "torch.from_dlpack(cupy_array)": "torch.from_dlpack(a)",
    "cupy.from_dlpack(tensor)": "cupy.from_dlpack(t)",
    "torch.as_tensor(cupy_array)": "torch.as_tensor(a)",
    "cupy.asarray(tensor)": "cupy.asarray(t)",
}
HANDING_OVER = f"""
import json, sys, timeit, cupy, torch
a, t = cupy.ones(1024), torch.ones(1024, device="cuda")
calls = {list(HAND_OVERS.values())}
for _ in sys.stdin:
    times = [timeit.timeit(call, number=500, globals=globals()) * 2e6 for call in calls]
    print(json.dumps(times), flush=True)
"""


def _beside_plain(name, words, program, rounds):
    plain = ["-Pc", program]
    commands = {name: ["-Pm", "interop", *words, "--", *plain], "without": plain}
    return children_in_turn(commands, rounds)


def measure(rounds):
    works = ("Small transformer step, checked", "Transformer step, checked")
    for work, times in zip(
        works, _beside_plain("interop check", ["check"], TRAINER, rounds), strict=True
    ):
        yield row(work, *times, times, 1.3, "ms")
    (times,) = _beside_plain("interop check", ["check"], LOADING, rounds)
    yield row("Small transformer step with a pinned loader, checked", *times, times, 1.5, "ms")
    protected = _beside_plain("protect()", ["run", "--safe"], HANDING_OVER, rounds)
    for work, times in zip(HAND_OVERS, protected, strict=True):
        yield row(f"`{work}`, protected", *times, times)
