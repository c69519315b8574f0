"""Prints paragraphs, tables and a progress bar, for a terminal or a notebook."""

import html
import itertools
import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tqdm.auto import tqdm

_WIDTH = 100
_GAP = "  "
_NARROWEST_COLUMN = 24  # no column is wrapped to less than this width
_NUMBER = re.compile(r"\d[\d.,e+]*( \w+)?")  # a number, with or without a unit

TextRows = Sequence[Sequence[str]]  # the first row is the header
Section = str | TextRows


class Prose(str):
    """Text whose lines are wrapped to the width of the tables when it is printed in a terminal."""


def as_text(sections: Sequence[Section]) -> str:
    return "\n\n".join(map(_text, sections))


def _text(section: Section) -> str:
    if isinstance(section, Prose):
        return "\n".join(part for line in section.splitlines() for part in _wrap(line, _WIDTH))
    return section if isinstance(section, str) else _text_table(section)


def _wrap(text: str, width: int) -> list[str]:
    return textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)


def _text_table(rows: TextRows) -> str:
    """Align the columns, with numbers to the right. The widest columns are wrapped until the table fits."""
    columns = [*zip(*rows)]
    widths = [max(1, *map(len, column)) for column in columns]
    least = [max(_NARROWEST_COLUMN, *map(len, " ".join(column).split())) for column in columns]
    for _ in range(sum(widths) + len(_GAP) * (len(widths) - 1) - _WIDTH):
        if shrinkable := [index for index, width in enumerate(widths) if width > least[index]]:
            widths[max(shrinkable, key=widths.__getitem__)] -= 1
    numeric = [all(not cell or _NUMBER.fullmatch(cell) for cell in column[1:]) for column in columns]
    lines = []
    for row in rows:
        for parts in itertools.zip_longest(*map(_wrap, row, widths), fillvalue=""):
            cells = (part.rjust(w) if right else part.ljust(w) for part, w, right in zip(parts, widths, numeric))
            lines.append(_GAP.join(cells).rstrip())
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
    """Yield a function to call after each trial step. The total grows, since the number of steps is not known."""
    with _Bar(desc="ckptwrap: planning", total=2, unit="step", leave=False, disable=not is_shown) as bar:

        def advance() -> None:
            bar.total = max(bar.total, bar.n + 1)
            bar.update()

        yield advance
