"""Checks every batch of random sizes from a DataLoader's ring, while the GPU is held up at random.

python -m support.loader_soak BATCHES, in `tests`
"""

import random
import sys

import torch

import interop
from support import cuda, loading


class Sized(loading.Numbered):
    def __getitem__(self, index):
        most = 1 << 20 if index % 50 == 0 else 1 << 12
        return torch.full((random.randint(1, most),), index, dtype=torch.int32)


def main(count):
    cuda.prepare()
    loader = torch.utils.data.DataLoader(Sized(count), None, num_workers=4)
    wrong = torch.zeros((), dtype=torch.int64, device="cuda")
    for index, batch in enumerate(interop.prefetch(loader, "torch")):
        if random.random() < 0.002:
            cuda.Latch(1, patience=random.random() / 100)
        wrong += (batch != index).any()
    print(wrong.item(), "wrong of", index + 1)
    return int(wrong.item() > 0)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))
