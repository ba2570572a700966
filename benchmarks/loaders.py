"""prefetch() around a DataLoader with 8 workers, beside `pin_memory=True`."""

import copy
import functools
import io
import itertools
import statistics
import time

import accelerate
import lightning
import numpy as np
import psutil
import spdl.pipeline
import torch
import torchvision
from PIL import Image
from support import cuda
from timing import interleave, row

import interop

WORKERS = 8
IMAGE = torch.rand(3, 224, 224)
LONG = (240, 48), (48, 16)


class Made:
    """A data set whose samples come from a function of the index."""

    def __init__(self, make, count):
        self.make, self.count = make, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.make(index)


def loader_of(make, size, batches, **options):
    dataset = Made(make, size * batches)
    return torch.utils.data.DataLoader(dataset, size, num_workers=WORKERS, **options)


def uploaded(batches):
    for batch in batches:
        values = batch.values() if isinstance(batch, dict) else batch
        yield [each.to("cuda", non_blocking=True) for each in values]


def cpu_seconds():
    """Of this process and its workers."""
    own = psutil.Process()
    return sum(sum(each.cpu_times()[:4]) for each in (own, *own.children()))


class Clock:
    """Times the batches of an epoch that follow the first few."""

    def __init__(self, length, warm_up):
        self.length, self.warm_up, self.count = length, warm_up, 0
        self.cpu, self.time = cpu_seconds(), time.perf_counter()

    def tick(self):
        self.count += 1
        if self.count == self.warm_up:
            self.cpu = cpu_seconds()
            cuda.sync()
            self.time = time.perf_counter()
        elif self.count == self.length:
            cuda.sync()
            scale = 1e3 / (self.length - self.warm_up)
            self.ms = (time.perf_counter() - self.time) * scale
            self.cpu_ms = (cpu_seconds() - self.cpu) * scale


def epoch(batches, clock, step=len):
    for batch in batches:
        step(batch), clock.tick()
    return clock


def compare(work, make, size, lengths, rounds, speed_up, run=epoch, others=(), **options):
    """`lengths` has an epoch's batches and its warm-up, for us and then for the slower peer.

    With no warm-up, each epoch is the first of a new loader, and so pays for its ring.
    """
    (count, warm_up), (few, few_warm_up) = lengths
    pinned = loader_of(make, size, few, pin_memory=True, **options)
    plain, cpu = loader_of(make, size, count, **options), {}

    def ours(library):
        def loop():
            loader = plain if warm_up else copy.copy(plain)
            return run(interop.prefetch(loader, library), Clock(count, warm_up))

        return loop

    def theirs():
        return run(uploaded(pinned) if run is not fitted else pinned, Clock(few, few_warm_up))

    def timed(name):
        clock = loops[name]()
        cpu.setdefault(name, []).append(clock.cpu_ms)
        return clock.ms

    loops = {"prefetch": ours("torch"), "pin_memory": theirs}
    loops |= {name: loop or ours(name.removeprefix("to ")) for name, loop in dict(others).items()}
    times = interleave({name: lambda name=name: timed(name) for name in loops}, rounds)
    result = row(work, "prefetch", "pin_memory", times, speed_up and round(1 / speed_up, 3), "ms")
    return result | {"cpu_ms": {name: statistics.median(each[1:]) for name, each in cpu.items()}}


def images(rounds):
    work, array = "A loader of 37 MiB of ready images", IMAGE.numpy()
    yield compare(work, lambda n: (IMAGE, n), 64, LONG, rounds, 8)
    yield compare("The same, from NumPy samples", lambda n: (array, n), 64, LONG, rounds, 6)


def short_epochs(rounds):
    for count in (16, 96):  # the longer one ends soon after its slots are pinned
        work = f"A new loader of 37 MiB, for a whole epoch of {count} batches"
        yield compare(work, lambda n: (IMAGE, n), 64, [(count, 0)] * 2, rounds, None)


def other_batches(rounds):
    fields = {f"field {n}": torch.rand(32) for n in range(40)}
    yield compare("A loader of 40 small fields", lambda _: fields, 16, LONG, rounds, 10)

    rows = torch.rand(2048, 128)

    def padded(samples):
        return [torch.nn.utils.rnn.pad_sequence(samples, batch_first=True)]

    def sequence(index):
        return rows[: 256 + index * 7919 % 1000 + index // 32 % 8 * 100]

    work = "A loader's own `collate_fn`, with sizes that vary"
    yield compare(work, sequence, 32, LONG, rounds, 3, collate_fn=padded)

    noise = np.random.default_rng(0).integers(256, size=(224, 224, 3), dtype="uint8")
    Image.fromarray(noise).save(file := io.BytesIO(), "JPEG")

    def decoded(index):
        return np.array(Image.open(io.BytesIO(file.getvalue()))), index

    yield compare("A loader that decodes JPEGs", decoded, 64, [(80, 16)] * 2, rounds, 1)


def training(rounds):
    model = torchvision.models.resnet18().cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(batch):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(batch[0]), batch[1])
        loss.backward(), optimizer.step()

    work = "ResNet-18, from a loader of 147 MiB"
    run, lengths = functools.partial(epoch, step=step), [(56, 24), (20, 8)]
    result = compare(work, lambda n: (IMAGE, n % 10), 256, lengths, rounds, None, run)
    ready = [(IMAGE.cuda().repeat(256, 1, 1, 1), torch.zeros(256, device="cuda").long())] * 24
    alone = interleave({"the step alone": lambda: run(ready, Clock(24, 4)).ms}, rounds)
    yield row(work, "prefetch", "the step alone", result["times"] | alone, 1.05, "ms")


def fitted(loader, clock):
    class Module(lightning.LightningModule):
        def training_step(self, batch):
            clock.tick()

        def configure_optimizers(self):
            return None

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    quiet["plugins"] = lightning.fabric.plugins.environments.LightningEnvironment()
    lightning.Trainer(max_epochs=1, enable_model_summary=False, **quiet).fit(Module(), loader)
    return clock


def spdl_loop(count, warm_up):
    """Each worker collates as a DataLoader's does, and sends through an arena of its own."""

    class Share:
        def __iter__(self):
            samples = [(IMAGE, n) for n in range(64)]
            return (torch.utils.data.default_collate(samples) for _ in range(count // WORKERS))

    def start():
        arena = spdl.pipeline.SharedMemorySegmentPool(40 << 20, 4)
        return spdl.pipeline.iterate_in_subprocess(
            lambda: torch.set_num_threads(1) or Share(), mp_context="fork", arena=arena, daemon=True
        )

    workers = [start() for _ in range(WORKERS)]
    return lambda: epoch(
        uploaded(itertools.chain.from_iterable(zip(*workers, strict=True))), Clock(count, warm_up)
    )


def elsewhere(rounds):
    def image(index):
        return IMAGE, index

    yield compare("A loader of 37 MiB, under Lightning", image, 64, LONG, rounds, None, fitted)
    prepared = accelerate.Accelerator().prepare(loader_of(image, 64, 32, pin_memory=True))
    loops = {"prefetch": interop.prefetch(prepared, "torch"), "accelerate": prepared}
    times = {name: lambda x=loop: epoch(x, Clock(32, 8)).ms for name, loop in loops.items()}
    work = "A loader of 37 MiB, under accelerate"
    yield row(work, "prefetch", "accelerate", interleave(times, rounds), None, "ms")
    # Last, since JAX's threads make a fork slower.
    others = {"SPDL's arena": spdl_loop(48, 16), "to cupy": None, "to jax": None}
    yield compare(
        "A loader of 37 MiB, to each library", image, 64, LONG, rounds, None, epoch, others
    )


def measure(rounds):
    for part in (images, other_batches, training, short_epochs, elsewhere):
        yield from part(rounds)
