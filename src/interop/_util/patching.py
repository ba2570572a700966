"""Changes to other libraries that can be taken back."""

from contextlib import ExitStack
from typing import Any


def replace(undo: ExitStack, owner: Any, name: str, new: object) -> None:
    """Replaces an attribute until `undo` closes.

    If someone else has replaced it in turn by then, theirs stays, and so ours beneath it.
    """
    own = vars(owner)
    was_its_own, old = name in own, own.get(name)
    setattr(owner, name, new)

    @undo.callback
    def restore() -> None:
        if vars(owner).get(name) is not new:
            return
        if was_its_own:
            setattr(owner, name, old)
        else:
            delattr(owner, name)
