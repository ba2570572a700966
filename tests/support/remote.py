"""A spawned process that runs what it is sent. It has no set-up of its own."""

import multiprocessing
import os
import textwrap
from unittest import mock


def _serve(pipe):
    names = {}
    while (message := pipe.recv()) is not None:
        code, values = message
        names.update(values, result=None)
        try:
            exec(code, names)
            pipe.send((names.pop("result"), None))
        except Exception as error:
            pipe.send((None, error))
        del message, values


class Remote:
    def __init__(self, **options):
        from support import process

        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs,), daemon=True)
        options.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "8")
        with theirs, mock.patch.dict(os.environ, process.environment(**options)):
            self.process.start()

    def __call__(self, code, **values):
        """Runs the code with those variables. Gives what it left in `result`, or its exception."""
        self._pipe.send((textwrap.dedent(code), values))
        assert self._pipe.poll(120), "the child hangs"
        result, error = self._pipe.recv()
        if error:
            raise error
        return result

    def end(self, how="exit"):
        if self.process.is_alive():
            self._pipe.send(None) if how == "exit" else getattr(self.process, how)()
        self.process.join(60)
        return self.process.exitcode

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.end("kill")
        self._pipe.close()
        self.process.close()
