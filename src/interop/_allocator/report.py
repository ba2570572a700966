"""interop.report()."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from interop import _native
from interop._allocator.hooks import ALLOCATOR
from interop._registry import lookup
from interop._util.tables import Table, top
from interop.resources.adaptor import layers
from interop.resources.sources import Source, Sources, Stack, line_of, signed_bytes
from interop.resources.tracking import trackers


class Share(NamedTuple):
    place: str
    """"GPU 0" and so on, "pinned", "managed" or "host"."""
    library: str
    """Who asked: "cupy", "numba", "torch", "rmm", "interop", or "wrapped" for foreign memory."""
    live: int
    held: int
    """Released, but waiting for a user's work."""


class KeptBuffer(NamedTuple):
    ptr: int
    size: int
    dtype: str
    shape: tuple[int, ...]


class OtherPool(NamedTuple):
    name: str
    live: int
    cached: int


class Report(NamedTuple):
    """Who holds memory. It prints as tables; sizes in its fields are in bytes."""

    summary: str
    """One line, which is part of every out-of-memory message."""
    shares: list[Share]
    """Bytes under several Buffers count once."""
    cached: dict[str, int]
    """For each place, what interop's resources keep for reuse."""
    sources: list[Source]
    """While there is a TrackingResource: by stack, largest first."""
    kept_for_cai: list[KeptBuffer]
    """Closed Buffers that keep memory only because their CUDA Array Interface was read."""
    other_pools: list[OtherPool]
    """The libraries' own pools. One that interop draws on includes interop's blocks."""

    def _tables(self) -> list[Table]:
        size = signed_bytes
        usage = []
        for place, cached in self.cached.items():
            shares = [share for share in self.shares if share.place == place]
            live, held = sum(s.live for s in shares), sum(s.held for s in shares)
            usage.append([place, "all", size(live), size(held), size(cached)])
            usage += [["", s.library, size(s.live), size(s.held), ""] for s in shares]
        kept = [[hex(k.ptr), f"{k.dtype} {k.shape}", size(k.size)] for k in self.kept_for_cai]
        others = [[pool.name, size(pool.live), size(pool.cached)] for pool in self.other_pools]

        tables = [
            Table(
                "Memory held through interop",
                ["place", "library", "live", "held", "cached"],
                usage,
                2,
            ),
            Sources(self.sources).table(),
            top(
                "Closed, but kept for a CUDA Array Interface reader",
                ["address", "array", "size"],
                kept,
                len(kept),
            ),
            Table("The libraries' own pools", ["pool", "live", "cached"], others, 1),
        ]
        return [table for table in tables if table.rows]

    def __sub__(self, earlier: "Report") -> "Report":
        """What has changed since `earlier`. A size is negative where it has fallen."""
        if not isinstance(earlier, Report):
            return NotImplemented
        shares = [Share(*row) for row in _difference(self.shares, earlier.shares, 2)]
        cached = dict(_difference(self.cached.items(), earlier.cached.items(), 1))
        return Report(
            summary=f"the live bytes changed by {signed_bytes(sum(s.live for s in shares))}",
            shares=shares,
            cached={share.place: 0 for share in shares} | cached,
            sources=Sources.summed(
                (each.stack, each.library, sign * each.blocks, sign * each.live)
                for sign, report in ((1, self), (-1, earlier))
                for each in report.sources
            ),
            kept_for_cai=[each for each in self.kept_for_cai if each not in earlier.kept_for_cai],
            other_pools=[
                OtherPool(*row) for row in _difference(self.other_pools, earlier.other_pools, 1)
            ],
        )

    def __repr__(self) -> str:
        parts = [table.as_text() for table in self._tables()]
        return "\n\n".join(parts if self.cached else [self.summary, *parts])

    def _repr_html_(self) -> str:
        intro = "" if self.cached else f"<p>{self.summary}</p>"
        return intro + "".join(table.as_html() for table in self._tables())


def _difference(now: Iterable[Any], before: Iterable[Any], names: int) -> Iterator[Any]:
    """Subtracts rows that have that many names, and then numbers."""
    totals: dict[Any, Counter[int]] = {}
    for sign, rows in ((1, now), (-1, before)):
        for row in rows:
            changes = {column: sign * value for column, value in enumerate(row[names:])}
            totals.setdefault(row[:names], Counter()).update(changes)
    return ((*key, *total.values()) for key, total in totals.items() if any(total.values()))


def _wrapped() -> Iterator[tuple[Stack, str, int, int]]:
    """Yields the wrapped memory, by stack.

    Bytes count once, for the first Buffer on them, and not at all if they are ours.
    """
    ranges = _native.live_ranges()
    ours = [(start, end) for start, end, is_wrapped, _ in ranges if not is_wrapped]
    reached = upcoming = 0
    for start, end, is_wrapped, site in sorted(ranges, key=lambda each: (each[0], -each[1])):
        while upcoming < len(ours) and ours[upcoming][0] <= start:
            reached, upcoming = max(reached, ours[upcoming][1]), upcoming + 1
        if is_wrapped and site and end > reached:
            yield line_of(site).stack, "wrapped", 1, end - max(start, reached)
            reached = end


def _sources() -> Sources:
    # A block that passes two trackers counts once, at the outer one unless only the inner has it.
    blocks = {
        block.ptr: block
        for tracker in sorted(trackers, key=lambda tracker: len(list(layers(tracker))))
        for block in tracker.live()
        if block.size
    }
    parts = [(block.stack, block.library, 1, block.size) for block in blocks.values()]
    for library in lookup.in_use():
        for address, size, stack in ALLOCATOR.of(library.name).own_blocks():
            if address not in blocks:
                parts.append((stack, library.name, 1, size))
    return Sources.summed([*parts, *(_wrapped() if trackers else ())])


def report() -> Report:
    """Tell who holds memory: by place, library and source line, and in pools that are not ours.

    Returns:
        A `Report`, which prints as tables. Subtract an earlier one to see what has changed.

    Examples:
        >>> before = interop.report()
        >>> buffer = interop.empty(1024, "uint8")
        >>> [share.live for share in (interop.report() - before).shares]
        [1024]
    """
    places, summary = _native.usage()
    pools = [pool for hooks in ALLOCATOR.in_use() for pool in hooks.own_pools()]
    return Report(
        summary=summary,
        shares=[Share(place, *share) for place, shares, _ in places for share in shares],
        cached={place: cached for place, _, cached in places},
        sources=_sources(),
        kept_for_cai=sorted(map(KeptBuffer._make, _native.kept_for_cai()), key=lambda k: -k.size),
        other_pools=[OtherPool(*pool) for pool in pools if any(pool[1:])],
    )
