"""Paragraphs, tables and progress, printed for a terminal or a notebook."""

import html
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tqdm.auto import tqdm

_LAST_COLUMN_WIDTH = 80

TextRows = Sequence[Sequence[str]]  # the first is the header
Section = str | TextRows


def as_text(sections: Sequence[Section]) -> str:
    return "\n\n".join(section if isinstance(section, str) else _text_table(section) for section in sections)


def _text_table(rows: TextRows) -> str:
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


class _Bar(tqdm):
    """A progress bar without tqdm's monitor, a thread that would outlive it."""

    monitor_interval = 0


@contextmanager
def progress_bar(is_shown: bool) -> Iterator[Callable[[], None]]:
    """Gives a function to call after each trial step. How many there will be is not known."""
    with _Bar(desc="ckptwrap: planning", total=2, unit="step", leave=False, disable=not is_shown) as bar:

        def advance() -> None:
            bar.total = max(bar.total, bar.n + 1)
            bar.update()

        yield advance
