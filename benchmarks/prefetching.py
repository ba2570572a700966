"""prefetch() in a training loop, beside `.to("cuda", non_blocking=True)`."""

import time

import numpy as np
import torch
import torchvision
from support import cuda
from timing import interleave, row

import interop


def plain_loop(source):
    for batch in source:
        yield [torch.as_tensor(each).to("cuda", non_blocking=True) for each in batch]


def training(work, model, source, peer, rounds, reads_loss=False):
    optimizer = torch.optim.SGD(model.cuda().parameters(), 0.01)
    ready = [next(plain_loop(source))] * len(source)

    def step_time(batches):
        """From the end of the first step, whose upload nothing can hide, to that of the last."""
        start = None
        for x, labels in batches:
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(x), labels)
            loss.backward(), optimizer.step()
            if reads_loss or start is None:
                loss.item()
            start = start or time.perf_counter()
        cuda.sync()
        return (time.perf_counter() - start) * 1e3 / (len(source) - 1)

    calls = {
        "prefetch": lambda: step_time(interop.prefetch(source, "torch")),
        "the plain loop": lambda: step_time(plain_loop(source)),
        "the step alone": lambda: step_time(ready),
    }
    return row(work, "prefetch", peer, interleave(calls, rounds), 1.05, "ms")


def measure(rounds):
    def arrays(*shape, steps):
        return [(np.ones(shape, "float32"), np.zeros(shape[0], "int64"))] * steps

    resnet, images = torchvision.models.resnet18(), arrays(64, 3, 224, 224, steps=9)
    yield training("ResNet-18 fed from NumPy", resnet, images, "the step alone", rounds)
    work = "ResNet-18 fed from NumPy, with `loss.item()`"
    yield training(work, resnet, images, "the step alone", rounds, True)
    layers = torch.nn.Linear(784, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10)
    for count in (64, 1024):
        source = arrays(count, 784, steps=60)
        work = f"A small MLP on {count} rows"
        yield training(work, torch.nn.Sequential(*layers), source, "the plain loop", rounds)
    loader = torch.utils.data.DataLoader(arrays(64, 784, steps=60), None, pin_memory=True)
    work = "A small MLP, from a pinned DataLoader"
    yield training(work, torch.nn.Sequential(*layers), loader, "the plain loop", rounds)
