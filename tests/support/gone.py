"""Imported before interop, this has it find none of the libraries' private names.

The libraries themselves still need them, so they are hidden and not deleted.
"""

import pkgutil
import re
import sys

_resolve = pkgutil.resolve_name


def _hide(path):
    if sys._getframe(1).f_globals["__name__"].startswith("interop.") and not is_spared(path):
        raise AttributeError(path)
    return _resolve(path)


def is_spared(path):
    return any(re.search(pattern, path) for pattern in spared)


spared = []
pkgutil.resolve_name = _hide
