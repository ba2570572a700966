import os

from support import cuda

_current = []


class Stream:
    def __init__(self, null=False):
        self._raw = None if null else cuda.RawStream()
        self.ptr = 0 if null else self._raw.handle

    @classmethod
    def from_external(cls, source):
        stream = cls(null=True)
        stream.ptr, stream._foreign_stream_ref = source.__cuda_stream__()[1], source
        return stream

    def __cuda_stream__(self):
        return 0, self.ptr

    def __enter__(self):
        _current.append(self)
        return self

    def __exit__(self, *_):
        _current.pop()

    def use(self):
        _current[-1:] = [self]

    def begin_capture(self):
        self._graph = cuda.Graph(self).__enter__()

    def end_capture(self):
        self._graph.__exit__(None)
        return vars(self).pop("_graph")


class ExternalStream:
    begin_capture, end_capture = Stream.begin_capture, Stream.end_capture

    def __init__(self, ptr):
        self.ptr = ptr


if os.environ.get("CUPY_MODEL", "14") < "14":
    del Stream.from_external, Stream.__cuda_stream__
Stream.null = Stream(null=True)


def get_current_stream(device=0):
    return _current[-1] if _current else Stream.null
