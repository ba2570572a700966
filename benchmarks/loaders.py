"""prefetch() around a DataLoader with 8 workers, beside `pin_memory=True`."""

import io
import resource
import time

import numpy as np
import torch
import torchvision
from PIL import Image
from support import cuda
from timing import interleave, row

import interop

WORKERS = 8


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
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def epoch(batches, length, step, warm_up):
    """Gives ms a batch after the first few, and the ms of CPU time for each batch of the epoch."""
    cpu, start = cpu_seconds(), time.perf_counter()
    for count, batch in enumerate(batches, 1):
        step(batch)
        if count == warm_up:
            cuda.sync()
            start = time.perf_counter()
        elif count == length:
            cuda.sync()
            elapsed = time.perf_counter() - start
    return elapsed * 1e3 / (count - warm_up), (cpu_seconds() - cpu) * 1e3 / count


def compare(work, make, size, count, rounds, speed_up, step=len, warm_up=48, others=(), **options):
    pinned = loader_of(make, size, count, pin_memory=True, **options)
    plain, cpu = loader_of(make, size, count, **options), {}
    loops = {
        "prefetch": lambda: interop.prefetch(plain, "torch"),
        "pin_memory": lambda: uploaded(pinned),
    } | {f"to {name}": lambda name=name: interop.prefetch(plain, name) for name in others}

    def timed(name):
        elapsed, cpu[name] = epoch(loops[name](), count, step, warm_up)
        return elapsed

    times = interleave({name: lambda name=name: timed(name) for name in loops}, rounds)
    target = speed_up and round(1 / speed_up, 3)
    return row(work, "prefetch", "pin_memory", times, target, "ms") | {"cpu_ms": cpu}


def images(rounds):
    image = torch.rand(3, 224, 224)
    work = "A loader of 37 MiB of ready images"
    yield compare(work, lambda n: (image, n), 64, 200, rounds, 8)
    array = image.numpy()
    yield compare("The same, from NumPy samples", lambda n: (array, n), 64, 200, rounds, 6)
    work = "The same, for a whole epoch of 16 batches"
    yield compare(work, lambda n: (image, n), 64, 16, rounds, None, warm_up=0)


def other_batches(rounds):
    fields = {f"field {n}": torch.rand(32) for n in range(40)}
    yield compare("A loader of 40 small fields", lambda _: fields, 16, 150, rounds, 10)

    rows = torch.rand(2048, 128)

    def padded(samples):
        return [torch.nn.utils.rnn.pad_sequence(samples, batch_first=True)]

    def sequence(index):
        return rows[: 256 + index * 7919 % 1000 + index // 32 % 8 * 100]

    work = "A loader's own `collate_fn`, with sizes that vary"
    yield compare(work, sequence, 32, 150, rounds, 3, collate_fn=padded)

    noise = np.random.default_rng(0).integers(256, size=(224, 224, 3), dtype="uint8")
    Image.fromarray(noise).save(file := io.BytesIO(), "JPEG")

    def decoded(index):
        return np.array(Image.open(io.BytesIO(file.getvalue()))), index

    yield compare("A loader that decodes JPEGs", decoded, 64, 120, rounds, 1)


def training(rounds):
    model, image = torchvision.models.resnet18().cuda(), torch.rand(3, 224, 224)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(batch):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(batch[0]), batch[1])
        loss.backward(), optimizer.step()

    work = "ResNet-18, from a loader of 147 MiB"
    result = compare(work, lambda n: (image, n % 10), 256, 64, rounds, None, step, 24)
    ready = [(image.cuda().repeat(256, 1, 1, 1), torch.zeros(256, device="cuda").long())] * 24
    alone = interleave({"the step alone": lambda: epoch(ready, 24, step, 4)[0]}, rounds)
    yield row(work, "prefetch", "the step alone", result["times"] | alone, 1.05, "ms")


def other_libraries(rounds):
    """Last, since JAX's threads make a fork slower."""
    image, work = torch.rand(3, 224, 224), "A loader of 37 MiB, to each library"
    yield compare(work, lambda n: (image, n), 64, 120, rounds, None, others=["cupy", "jax"])


def measure(rounds):
    for part in (images, other_batches, training, other_libraries):
        yield from part(rounds)
