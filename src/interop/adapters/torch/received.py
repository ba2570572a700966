"""Tensors from torch's queue, whose sender keeps their memory until this process lets go of them.

One that the program has dropped may still be held for its consumers. If the process ended then,
the sender would never get it back.
"""

import atexit
import time
from multiprocessing import util
from typing import Any

from interop import _native
from interop.adapters.torch import private

PATIENCE = 10.0  # seconds. Work that is stuck must not keep the process from ending
_waited = 0.0  # by both hooks together, since most processes run both


def _is_any_alive(storages: dict[Any, Any]) -> bool:
    """The key of a GPU storage that was received is the driver's handle and an offset."""
    return any(
        type(key) is tuple and type(key[0]) is bytes and not storage.expired()
        for key, storage in list(storages.items())
    )


def _is_anything_held() -> bool:
    return any(held for _, shares, _ in _native.usage()[0] for _, _, held in shares)


def _give_back() -> None:
    global _waited
    storages, start = private.shared_storages.get() or {}, time.monotonic() - _waited
    while _is_any_alive(storages) and _is_anything_held() and _waited < PATIENCE:
        time.sleep(0.001)
        _native.poll()
        _waited = time.monotonic() - start


def _finalize_with_process(_module: object = None) -> None:
    util.Finalize(None, _give_back, exitpriority=0)


def give_back_at_exit() -> None:
    atexit.register(_give_back)
    # multiprocessing's forked children skip atexit, and forget the finalizers that they inherit.
    _finalize_with_process()
    util.register_after_fork(util, _finalize_with_process)
