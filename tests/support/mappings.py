"""Mappings that behave as other packages' do."""

import collections.abc
import dataclasses

import numpy


class Wrapper(collections.abc.MutableMapping):
    def __init__(self, items):
        self.inner = dict(items)

    def __getitem__(self, key):
        return self.inner[key]

    def __setitem__(self, key, value):
        self.inner[key] = value

    def __delitem__(self, key):
        del self.inner[key]

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)


class TensorDict(Wrapper):
    """As the real one: it iterates over rows, and makes every value its own kind."""

    __module__ = "tensordict._td"

    def __init__(self, items, batch_size, device):
        super().__init__(items)
        self.batch_size, self.device = batch_size, device

    def __iter__(self):
        return iter(range(self.batch_size))

    def __setitem__(self, key, value):
        self.inner[key] = numpy.asarray(value)

    def keys(self):
        return self.inner.keys()

    def empty(self):
        return TensorDict({}, self.batch_size, self.device)

    def clear_device_(self):
        self.device = None


@dataclasses.dataclass(init=False)
class TensorClass:
    """As the real one: its fields are in a TensorDict, which a copy shares."""

    x: object = property(
        lambda self: self.batch["x"], lambda self, value: self.batch.update(x=value)
    )

    @classmethod
    def from_tensordict(cls, batch):
        (made := cls()).batch = batch
        return made

    def empty(self):
        return self.from_tensordict(self.batch.empty())

    def clear_device_(self):
        self.batch.clear_device_()
