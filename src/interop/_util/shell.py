"""IPython, if the program runs in it."""

import sys
from typing import Any

from interop._util.imports import is_imported


def running_shell() -> Any:
    return sys.modules["IPython"].get_ipython() if is_imported("IPython") else None
