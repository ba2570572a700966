"""What the lines that support/mending.py adds to a racy program call."""

import sys

import torch

import interop
from support import cuda, racing

_events, _kept, _buffers = [], [], {}


def is_in(program):
    return racing.running == program


def is_of(value, library):
    return hasattr(value, "dtype") and type(value).__module__.startswith(library)


def _arrays(variables, library):
    lists = [each if isinstance(each, list) else [each] for each in variables.values()]
    found = [each for values in lists for each in values if is_of(each, library)]
    variables.clear()  # a frame keeps this dictionary, which would keep the arrays
    return found


def stream(name):
    return racing.named_streams()[name]


def _event_on(name):
    event = cuda.call("cuEventCreate", 2)
    cuda.call("cuEventRecord", event, stream(name))
    return event


def wait(name, other):
    cuda.call("cuStreamWaitEvent", stream(name), _event_on(other), 0)


def record(name):
    _events.append(_event_on(name))


def await_events():
    while _events:
        cuda.call("cuEventSynchronize", _events.pop())


def synchronize(name):
    cuda.sync(stream(name))


def block_until_ready(variables):
    sys.modules["jax"].block_until_ready(_arrays(variables, "jax"))


def record_tensors(variables, name):
    for tensor in _arrays(variables, "torch"):
        if tensor.is_cuda:
            tensor.record_stream(torch.cuda.ExternalStream(stream(name)))


def record_buffers(variables, name):
    for buffer in _arrays(variables, "interop"):
        buffer.record_stream(stream(name))


def wrap_all(variables, library):
    _buffers.update({id(array): interop.wrap(array) for array in _arrays(variables, library)})


def buffer_of(array):
    return _buffers.pop(id(array))


def keep(variables):
    _kept.extend(variables.values())
    variables.clear()
