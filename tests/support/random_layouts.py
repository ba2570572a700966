"""Seeded random layouts: permutations, crops, steps and flips."""

import math
import random
from typing import NamedTuple

DTYPES = {1: "uint8", 2: "float16", 4: "float32", 8: "float64", 16: "complex128"}
KINDS = ["permute", "permute", "flip", "permute flip", "crop", "step", "permute crop"]
KINDS += ["permute crop step flip"]


class Case(NamedTuple):
    """`array[index].transpose(axes)`, for a C-contiguous array of this shape and dtype."""

    shape: tuple
    dtype: str
    index: tuple
    axes: tuple

    def cut(self, array):
        return array[self.index].transpose(self.axes)

    @property
    def has_gaps(self):
        return any(len(range(n)[part]) < n for n, part in zip(self.shape, self.index, strict=True))

    def __str__(self):
        bounds = ((part.start, part.stop, part.step) for part in self.index)
        parts = (":".join(map(str, three)).replace("None", "") for three in bounds)
        return f"{self.dtype}{list(self.shape)}[{', '.join(parts)}].transpose{self.axes}"


def _lengths(rng, ndim, elements):
    """Odd lengths, from 3 up, with a product of at least `elements`."""
    weights = [rng.uniform(0.15, 1) for _ in range(ndim)]
    lengths = [max(3, int(elements ** (weight / sum(weights)))) | 1 for weight in weights]
    longest = lengths.index(max(lengths))
    lengths[longest] = -(-elements * lengths[longest] // math.prod(lengths)) | 1
    return lengths


def random_case(rng, nbytes):
    """One whose result has `nbytes` or a little more. About half have no gaps."""
    itemsize, ndim = rng.choice(list(DTYPES)), rng.randint(2, 6)
    kinds, lengths = rng.choice(KINDS), _lengths(rng, ndim, max(1, nbytes // itemsize))
    chosen = {
        kind: rng.sample(range(ndim), rng.randint(1, 2)) if kind in kinds else []
        for kind in ("crop", "step", "flip")
    }
    shape, index = [], []
    for axis, length in enumerate(lengths):
        step = rng.choice([2, 3]) if axis in chosen["step"] else 1
        before, after = (rng.randint(1, 3), rng.randint(0, 3)) if axis in chosen["crop"] else (0, 0)
        last = before + (length - 1) * step
        shape.append(last + 1 + after)
        flipped = slice(last, before - 1 if before else None, -step)
        index.append(flipped if axis in chosen["flip"] else slice(before, last + 1, step))
    axes = list(range(ndim))
    while "permute" in kinds and axes == sorted(axes):
        rng.shuffle(axes)
    return Case(tuple(shape), DTYPES[itemsize], tuple(index), tuple(axes))


def random_cases(seed, count, nbytes):
    rng = random.Random(seed)
    return [random_case(rng, nbytes) for _ in range(count)]
