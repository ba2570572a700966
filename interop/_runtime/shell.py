"""IPython, if the program runs in it."""

import sys
from typing import Any


def running_shell() -> Any:
    find = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return find() if find else None
