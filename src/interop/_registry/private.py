"""The names that we use and a library does not promise, each with what happens when it is gone.

A path is `module:attribute.attribute`, as in an entry point.
"""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

Find = Callable[[str], Any]


def resolve(path: str) -> Any:
    import pkgutil

    return pkgutil.resolve_name(path)


def set_by_init(path: str) -> str:
    """Finds an attribute that only instances have, and gives its name."""
    cls, _, name = path.rpartition(".")
    if name not in resolve(cls).__init__.__code__.co_names:
        raise AttributeError(name)
    return name


def attribute_name(path: str) -> str:
    """Finds an attribute of a class, and gives its name."""
    resolve(path)
    return path.replace(":", ".").rpartition(".")[2]


class Need:
    """One or more names, which are of use only together."""

    def __init__(
        self, library: str, paths: tuple[str, ...], loss: str, find: Find, applies: bool
    ) -> None:
        self.paths, self.applies = paths, applies
        self._library, self._loss, self._find = library, loss, find

    @functools.cached_property
    def _found(self) -> tuple[Any, str | None]:
        values = []
        for path in self.paths:
            try:
                values.append(self._find(path))
            except (AttributeError, ImportError):
                name = path if "::" in path else path.replace(":", ".").rstrip(".")
                return None, f"{self._library} has no {name}, so {self._loss}"
        return values[0] if len(values) == 1 else values, None

    @property
    def complaint(self) -> str | None:
        return self._found[1]

    def get(self) -> Any:
        """What the paths lead to: the one object, or a list."""
        return self._found[0]

    def require(self) -> Any:
        """The same, for a caller that cannot do without them."""
        found, complaint = self._found
        if complaint:
            raise RuntimeError(complaint)
        return found


class _Optional(Need):
    _has_warned = False

    def get(self) -> Any:
        if self.complaint and self.applies and not self._has_warned:
            self._has_warned = True
            warnings.warn(f"interop: {self.complaint}", RuntimeWarning, stacklevel=2)
        return super().get()


class _Required(Need):
    def get(self) -> Any:
        return self.require()


class PrivateNames:
    """One library's table. A name that does not `apply` to this build is not missed."""

    def __init__(self, library: str, version: str) -> None:
        self.library = f"{library} {version}".strip()
        self.needs: list[Need] = []

    def or_slower(
        self, path: str, instead: Any, *, find: Find = resolve, applies: bool = True
    ) -> Any:
        """The object itself, or `instead`, which is as safe."""
        need = Need(self.library, (path,), "a slower way is taken", find, applies)
        self.needs.append(need)
        return instead if need.complaint else need.get()

    def or_off(self, *paths: str, loss: str, find: Find = resolve, applies: bool = True) -> Need:
        """Makes the names optional: without them, get() gives None, and warns the first time."""
        self.needs.append(need := _Optional(self.library, paths, loss, find, applies))
        return need

    def or_error(self, *paths: str, loss: str, find: Find = resolve, applies: bool = True) -> Need:
        """Makes the names required: without them, get() raises."""
        self.needs.append(need := _Required(self.library, paths, loss, find, applies))
        return need

    def complaints(self) -> Iterator[str]:
        return (need.complaint for need in self.needs if need.applies and need.complaint)
