"""interop.report()."""

import html
from collections import Counter
from typing import NamedTuple

from interop import _native, adapters
from interop._native import format_bytes
from interop.resources.adaptor import layers
from interop.resources.tracking import trackers

_ROWS_SHOWN = 10


class Share(NamedTuple):
    place: str
    """"GPU 0" and so on, "pinned", "managed" or "host"."""
    library: str
    """Who asked for it: "cupy", "numba", "torch", "interop", or "wrapped" for foreign memory."""
    live: int
    held: int
    """Released, but waiting for a user's work."""


class Source(NamedTuple):
    source: str
    library: str
    blocks: int
    live: int


class KeptBuffer(NamedTuple):
    ptr: int
    size: int
    dtype: str
    shape: tuple[int, ...]


class OtherPool(NamedTuple):
    name: str
    live: int
    cached: int


class _Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    # The columns before this one hold text, and the rest numbers.
    first_number: int
    more: int = 0

    def as_text(self) -> str:
        printable = [[_printable(cell) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*printable, strict=True)]
        lines = [
            "  ".join(
                cell.ljust(width) if column < self.first_number else cell.rjust(width)
                for column, (cell, width) in enumerate(zip(row, widths, strict=True))
            )
            for row in printable
        ]
        lines += [f"and {self.more} more"] if self.more else []
        return "\n".join([self.title, *(f"  {line.rstrip()}" for line in lines)])

    def as_html(self) -> str:
        def row_html(tag: str, cells: list[str]) -> str:
            aligned = (
                f'<{tag} style="text-align:{"left" if column < self.first_number else "right"}">'
                f"{html.escape(_printable(cell))}</{tag}>"
                for column, cell in enumerate(cells)
            )
            return f"<tr>{''.join(aligned)}</tr>"

        body = "".join(row_html("td", row) for row in self.rows)
        return (
            f"<p><b>{self.title}</b></p><table><thead>{row_html('th', self.header)}</thead>"
            f"<tbody>{body}</tbody></table>" + (f"<p>and {self.more} more</p>" if self.more else "")
        )


def _printable(text: str) -> str:
    """A file name may hold a terminal's control codes."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class Report(NamedTuple):
    """Who holds memory. It prints as tables; sizes in its fields are in bytes."""

    summary: str
    shares: list[Share]
    cached: dict[str, int]
    """For each place, what interop's resources keep for reuse."""
    sources: list[Source]
    """For memory from a TrackingResource, largest first."""
    kept_for_cai: list[KeptBuffer]
    """Closed Buffers that keep memory only because their CUDA Array Interface was read."""
    other_pools: list[OtherPool]

    def _tables(self) -> list[_Table]:
        size = format_bytes
        usage = []
        for place, cached in self.cached.items():
            shares = [share for share in self.shares if share.place == place]
            live, held = sum(s.live for s in shares), sum(s.held for s in shares)
            usage.append([place, "all", size(live), size(held), size(cached)])
            usage += [["", s.library, size(s.live), size(s.held), ""] for s in shares]
        sources = [[s.source, s.library, str(s.blocks), size(s.live)] for s in self.sources]
        kept = [[hex(k.ptr), f"{k.dtype} {k.shape}", size(k.size)] for k in self.kept_for_cai]
        others = [[pool.name, size(pool.live), size(pool.cached)] for pool in self.other_pools]

        def top(title: str, header: list[str], rows: list[list[str]]) -> _Table:
            return _Table(title, header, rows[:_ROWS_SHOWN], 2, len(rows[_ROWS_SHOWN:]))

        tables = [
            _Table(
                "Memory held through interop",
                ["place", "library", "live", "held", "cached"],
                usage,
                2,
            ),
            top("Tracked memory by source line", ["source", "library", "blocks", "live"], sources),
            top(
                "Closed, but kept for a CUDA Array Interface reader",
                ["address", "array", "size"],
                kept,
            ),
            _Table("The libraries' own pools", ["pool", "live", "cached"], others, 1),
        ]
        return [table for table in tables if table.rows]

    def __repr__(self) -> str:
        parts = [table.as_text() for table in self._tables()]
        return "\n\n".join(parts if self.cached else [self.summary, *parts])

    def _repr_html_(self) -> str:
        intro = "" if self.cached else f"<p>{self.summary}</p>"
        return intro + "".join(table.as_html() for table in self._tables())


def _sources() -> list[Source]:
    everyone = list(trackers)
    # A block that passes two trackers counts once, at the outer one unless only the inner has it.
    blocks = {
        block.ptr: block
        for tracker in sorted(everyone, key=lambda tracker: len(list(layers(tracker))))
        for block in tracker.live()
        if block.size
    }
    counts: Counter[tuple[str, str]] = Counter()
    sizes: Counter[tuple[str, str]] = Counter()
    for block in blocks.values():
        key = block.source or "(unknown)", block.library
        counts[key] += 1
        sizes[key] += block.size
    return [Source(*key, counts[key], size) for key, size in sizes.most_common()]


def report() -> Report:
    """Who holds memory: by place, library and source line, and in pools that are not ours."""
    places, summary = _native.usage()
    return Report(
        summary=summary,
        shares=[Share(place, *share) for place, shares, _ in places for share in shares],
        cached={place: cached for place, _, cached in places},
        sources=_sources(),
        kept_for_cai=sorted(map(KeptBuffer._make, _native.kept_for_cai()), key=lambda k: -k.size),
        other_pools=[OtherPool(*pool) for pool in adapters.own_pools() if any(pool[1:])],
    )
