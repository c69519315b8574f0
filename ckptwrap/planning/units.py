"""Sizes as people write them, and tables for terminals and notebooks."""

import html
import re
import textwrap
from collections.abc import Sequence

_SIZE = re.compile(r"\s*((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*(?:([kmgt])(i?))?(b?)\s*", re.IGNORECASE)


def parse_bytes(text: str) -> float | None:
    """ "6GiB", "500 MB" or "6e9". None for anything else, including "6G", which could mean either."""
    match = _SIZE.fullmatch(text)
    if match is None or (match[2] and not match[4]):
        return None
    return float(match[1]) * (1024 if match[3] else 1000) ** (" kmgt".index(match[2].lower()) if match[2] else 0)


def format_bytes(nbytes: float) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if abs(nbytes) >= 1024**power:
            return f"{nbytes / 1024**power:.{2 if power > 2 else 1}f} {unit}"
    return f"{nbytes:.0f} B"


_LAST_COLUMN_WIDTH = 80

Rows = Sequence[Sequence[str]]  # the first is the header
Section = str | Rows


def as_text(sections: Sequence[Section]) -> str:
    return "\n\n".join(section if isinstance(section, str) else _text_table(section) for section in sections)


def _text_table(rows: Rows) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    numeric = [all(cell[:1].isdigit() or not cell for cell in column[1:]) for column in zip(*rows)]
    lines = []
    for row in rows:
        *cells, last = (cell.rjust(w) if right else cell.ljust(w) for cell, w, right in zip(row, widths, numeric))
        start = "".join(f"{cell}  " for cell in cells)
        parts = textwrap.wrap(last, _LAST_COLUMN_WIDTH, break_long_words=False, break_on_hyphens=False) or [""]
        lines.append((start + f"\n{' ' * len(start)}".join(parts)).rstrip())
    return "\n".join(lines)


def as_html(sections: Sequence[Section]) -> str:
    parts = []
    for section in sections:
        if isinstance(section, str):
            parts.append("<p>" + "<br>".join(map(html.escape, section.splitlines())) + "</p>")
        else:
            header, *body = section
            parts.append(f"<table>{_html_row(header, 'th')}{''.join(_html_row(row, 'td') for row in body)}</table>")
    return "\n".join(parts)


def _html_row(cells: Sequence[str], tag: str) -> str:
    return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"
