"""The global random generators of Python and NumPy."""

import pickle
import random
import sys


def state() -> bytes:
    """Gives the state of the global random generators, in a form that can be compared."""
    numpy = sys.modules.get("numpy.random")
    return pickle.dumps((random.getstate(), numpy and numpy.get_state(legacy=False)))


def set_state(saved: bytes) -> None:
    own, numpy = pickle.loads(saved)
    random.setstate(own)
    if numpy:
        sys.modules["numpy.random"].set_state(numpy)
