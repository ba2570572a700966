"""Tables for a terminal and for a notebook."""

import html
import itertools
from collections.abc import Iterable
from typing import NamedTuple

_ROWS_SHOWN = 10


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    # The columns before this one hold text, and the rest numbers.
    first_number: int
    more: int = 0

    def as_text(self) -> str:
        cells = [[printable(cell) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = [
            "  ".join(
                cell.ljust(width) if column < self.first_number else cell.rjust(width)
                for column, (cell, width) in enumerate(zip(row, widths, strict=True))
            )
            for row in cells
        ]
        lines += [f"and {self.more} more"] if self.more else []
        return "\n".join([self.title, *(f"  {line.rstrip()}" for line in lines)])

    def as_html(self) -> str:
        def row_html(tag: str, cells: list[str]) -> str:
            aligned = (
                f'<{tag} style="text-align:{"left" if column < self.first_number else "right"}">'
                f"{html.escape(printable(cell))}</{tag}>"
                for column, cell in enumerate(cells)
            )
            return f"<tr>{''.join(aligned)}</tr>"

        body = "".join(row_html("td", row) for row in self.rows)
        return (
            f"<p><b>{self.title}</b></p><table><thead>{row_html('th', self.header)}</thead>"
            f"<tbody>{body}</tbody></table>" + (f"<p>and {self.more} more</p>" if self.more else "")
        )


def printable(text: str) -> str:
    """Escapes a terminal's control codes, which a file name may hold."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def top(title: str, header: list[str], rows: Iterable[list[str]], count: int) -> Table:
    """The first few of `count` rows, of which two columns are text."""
    shown = list(itertools.islice(rows, _ROWS_SHOWN))
    return Table(title, header, shown, 2, count - len(shown))
