"""Data sets for a DataLoader's workers, which import them by name when they are spawned."""

import collections
import os
import signal

import numpy
import torch

Pair = collections.namedtuple("Pair", "left right")


class Numbered:
    """Every element of a sample is its index. With a `seed`, their sizes vary."""

    def __init__(self, count, size=64, seed=None):
        self.count, self.size, self.seed = count, size, seed

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        size = self.size
        if self.seed is not None:
            size = int(numpy.random.default_rng([self.seed, index]).integers(1, size + 1))
        return torch.full((size,), index, dtype=torch.int32)


class Mixed(Numbered):
    def __getitem__(self, index):
        image = torch.arange(24.0).view(2, 3, 4) + index
        return {
            "image": image.permute(1, 2, 0),
            "pair": Pair(numpy.full((3, 2), index, "int16").T, image.bfloat16()[:, ::2]),
            "noise": torch.rand(2),
            "empty": torch.empty(0, 3),
            "scalar": torch.tensor(index % 2 == 0),
            "number": index,
            "name": f"sample {index}",
        }


class Streamed(torch.utils.data.IterableDataset):
    def __iter__(self):
        worker = torch.utils.data.get_worker_info().id
        return (Mixed(0)[100 * worker + index] for index in range(5 + 9 * worker))


class Failing(Numbered):
    def __init__(self, how):
        super().__init__(40)
        self.how = how

    def __getitem__(self, index):
        if index != 21:
            return super().__getitem__(index)
        if self.how == "is killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.how == "hangs":
            signal.pause()
        if self.how == "raises":
            raise KeyError("the sample's own")
        return torch.zeros(3, dtype=torch.int32)


class MixesWithTheFirst:
    """A collate_fn that keeps what it has stacked."""

    first = None

    def __call__(self, samples):
        batch = torch.utils.data.default_collate(samples)
        self.first = batch if self.first is None else self.first
        return batch, self.first, batch[:, ::2].T


class Hiding:
    """A batch whose tensor only its own code can reach."""

    def __init__(self, samples):
        self.get = torch.utils.data.default_collate(samples).tolist

    def __reduce__(self):
        return hidden, (self.get.__self__,)


def hidden(tensor):
    return lambda: tensor
