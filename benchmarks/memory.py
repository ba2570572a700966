"""Peak memory beside the libraries' own hand-over, and how soon memory comes back."""

import json

from support import process
from timing import row

PROGRAM = """
import json
from support.handovers import *
start("alone")
peaks, waits = {}, []
for owner, consumer in (("torch", "cupy"), ("torch", "numba"), ("cupy", "torch"), ("jax", "torch")):
    peaks[f"{owner} to {consumer}"] = [
        peak_blocks(owner, consumer, ours, steps=30) * BLOCK / 2**20 for ours in (True, False)
    ]
for owner, consumer in PAIRS * 3:
    level = live_bytes(owner)
    step(owner, consumer, True, None, lambda: None)
    cuda.sync()
    waits.append(seconds_until_back(owner, level) * 1e3)
print(json.dumps([peaks, max(waits)]))
"""


def fixed(**values):
    return {name.replace("_", " "): {"median": v, "spread": 0} for name, v in values.items()}


def measure(_rounds):
    peaks, slowest = json.loads(process.run(PROGRAM, quiet=False))
    for pair, (ours, plain) in peaks.items():
        # One block more, or two where the owner's stream cannot be known.
        target = round((plain + (64 if pair.startswith("torch") else 128)) / plain, 2)
        times = fixed(interop=ours, plain_DLPack=plain)
        yield row(f"Peak memory, {pair}", *times, times, target, "MiB")
    times = fixed(slowest=slowest, bound=100)
    yield row("Memory back unasked", *times, times, 1.0, "ms")
