"""A report as HTML, for notebooks, with a picture of each race."""

import html

from interop._check import sources, wording
from interop._check.findings import Entry, Outcome
from interop._util.tables import printable

_RED = "#d9480f"
_LANES = (30, 110)
_BOX, _FIRST_AT, _LATER_AT, _WIDTH = 210, 190, 330, 620


def _text(text: str, longest: int | None = None) -> str:
    text = printable(text)
    return html.escape(text if not longest or len(text) <= longest else "…" + text[1 - longest :])


def _lane(use: Entry, y: int, x: int) -> str:
    what = use["operation"] or use["kernel"] if use["stream"] != "host" else use["access"]
    where = sources.where(use["site"] and use["site"]["inner"])
    middle = f'x="{x + _BOX // 2}" text-anchor="middle"'
    return (
        f'<text x="0" y="{y + 4}">{_text(wording.stream_of(use))}</text>'
        f'<path d="M170 {y}H{x}M{x + _BOX} {y}H{_WIDTH}" stroke="currentColor" opacity=".5"/>'
        f'<rect x="{x}" y="{y - 20}" width="{_BOX}" height="40" rx="4" fill="#8882" '
        'stroke="currentColor"/>'
        f'<text {middle} y="{y - 3}">{_text(what, 27)}</text>'
        f'<text {middle} y="{y + 12}">{_text(where, 27)}</text>'
    )


def picture(finding: Entry) -> str:
    """The two pieces of work overlap in time. An arrow shows the wait that would part them."""
    top, bottom = _LANES
    start, turn = _FIRST_AT + _BOX, (top + bottom) // 2
    arrow = f"M{start} {top}h15V{turn}H{_LATER_AT - 25}V{bottom}h17"
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{bottom + 25}" '
        'font-family="monospace" font-size="12" fill="currentColor" role="img" '
        'aria-label="The later work does not wait for the earlier">'
        f"{_lane(finding['earlier'], top, _FIRST_AT)}{_lane(finding['later'], bottom, _LATER_AT)}"
        f'<path d="{arrow}" fill="none" stroke="{_RED}" stroke-width="2" stroke-dasharray="5 3"/>'
        f'<path d="M{_LATER_AT} {bottom}l-9 -5v10z" fill="{_RED}"/>'
        f'<text x="{start + 25}" y="{turn + 4}" fill="{_RED}">missing wait</text></svg>'
    )


def _preformatted(lines: list[str]) -> str:
    text = "\n".join(map(_text, lines))
    return f'<pre style="margin:0;white-space:pre-wrap;background:none">{text}</pre>'


def _finding(finding: Entry, stacks: bool) -> str:
    style = 'style="text-align:left;vertical-align:top"'
    rows = "".join(
        f"<tr><th {style}>{label}</th><td {style}>{_preformatted(lines)}</td></tr>"
        for label, lines in wording.rows(finding, stacks)
    )
    drawing = "" if finding["kind"] == "stale graph" else picture(finding)  # no wait would mend it
    return f"<p><b>{_text(wording.headline(finding))}</b></p>{drawing}<table>{rows}</table>"


def report(outcome: Outcome, strict: bool, stacks: bool) -> str:
    parts = [_finding(finding, stacks) for finding in wording.shown(outcome, strict)]
    parts.append(_preformatted(wording.ending(outcome, strict).split("\n")))
    # Jupyter would otherwise take text between two dollar signs for mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
