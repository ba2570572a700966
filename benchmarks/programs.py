"""Whole programs: a pipeline, training, and the import."""

import time

import torch
from support import process
from timing import children_in_turn, interleave, row

import interop

STEPS, COUNT = 12, 64 << 20  # 256 MiB of float32


def pipeline(rounds):
    source = torch.ones(COUNT).pin_memory()
    upload, compute = torch.cuda.Stream(), torch.cuda.Stream()
    total, slots = torch.zeros((), device="cuda"), [torch.empty(COUNT, device="cuda") for _ in "ab"]
    pinned = interop.wrap(source, stream=upload)

    def work(tensor):
        for _ in range(60):  # about as long as the upload
            total.add_(tensor.sum())

    def fresh_buffers():
        for _ in range(STEPS):
            buffer = interop.empty(COUNT, "float32", stream=upload)
            buffer.copy_from(pinned)
            work(buffer.to_torch())

    def double_buffering():
        done = [torch.cuda.Event() for _ in slots]
        for step in range(STEPS):
            slot, free = slots[step % 2], done[step % 2]
            upload.wait_event(free)
            with torch.cuda.stream(upload):
                slot.copy_(source, non_blocking=True)
            compute.wait_stream(upload)
            work(slot)
            free.record(compute)

    def timed(program):
        def sample():
            start = time.perf_counter()
            with torch.cuda.stream(compute):
                program()
            torch.cuda.synchronize()
            interop.drain()
            return (time.perf_counter() - start) * 1e3

        return sample

    contenders = {"interop": timed(fresh_buffers), "double buffering": timed(double_buffering)}
    return row("Upload and compute", *contenders, interleave(contenders, rounds), 1.05, "ms")


# torch's allocator is replaced for good, so each contender is a process that runs on request.
TRAINER = """
import json, sys, time, torch, interop
from support.transformer import Trainer
if ours := sys.argv[1] == "interop":
    interop.install(libraries=["torch"])
trainer = Trainer(width=512, layers=4, batch=32, longest=512)
for _ in sys.stdin:
    start = time.perf_counter()
    trainer.epoch()
    step = (time.perf_counter() - start) / len(trainer.batches) * 1e3
    report = interop.report()
    kept = sum(share.live + share.held for share in report.shares) + sum(report.cached.values())
    print(json.dumps([step, (kept if ours else torch.cuda.memory_reserved()) / 2**20]), flush=True)
"""


def training(rounds):
    commands = {name: ["-Pc", TRAINER, name] for name in ("interop", "torch's allocator")}
    times, reserved = children_in_turn(commands, rounds)
    yield row("Transformer step", *commands, times, 1.02, "ms")
    yield row("Transformer, reserved memory", *commands, reserved, 1.1, "MiB")


def imports(rounds):
    def timed(package):
        code = f"from time import time; start = time(); import {package}; print(time() - start)"
        return lambda: float(process.run(code, quiet=False)) * 1e3

    contenders = {package: timed(package) for package in ("interop", "rmm")}
    return row("`import`", *contenders, interleave(contenders, rounds), 0.25, "ms")


def measure(rounds):
    yield pipeline(rounds // 2)
    yield from training(rounds // 2)
    yield imports(rounds // 4)
