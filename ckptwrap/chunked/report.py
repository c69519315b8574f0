"""Tells a caller what ran in chunks or tiles, and what could not."""

import linecache
import os
import sysconfig
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from ckptwrap import _compat


@dataclass(eq=False)
class Report:
    """What became of lazy logits and of tiled modules while it was open."""

    chunked: int = 0  # losses and other results that were computed from logits in chunks
    materialised: list[str] = field(default_factory=list)  # what needed real logits or their real gradient, and where
    chunk_tokens: int = 0  # of the chunk that took the most memory, which is `chunk_bytes`
    chunk_bytes: int = 0
    tiled: set[tuple[str, str]] = field(default_factory=set)  # blocks and their modules
    untiled: dict[tuple[str, str], str] = field(default_factory=dict)  # and why
    has_given_up: bool = False  # on tiling a module that had begun to run
    untiled_bytes: int = 0  # the most that a tiled module would have taken whole
    is_planning: bool = False  # then its reader tells the user, and there are no warnings
    is_trying_tiles: bool = False  # the same, for tiles alone
    # Told the bytes of real logits before they are computed, and then those of what each operator makes of them.
    before_computing: Callable[[int], None] = lambda _: None
    after_reading: Callable[[int], None] = lambda _: None
    before_chunks: Callable[[float, int], None] = lambda *_: None  # told their bytes for each token, and their tokens


class _Watching(threading.local):
    """The reports that are open on this thread."""

    def __init__(self) -> None:
        self.reports: list[Report] = []


_watching = _Watching()


def open_reports() -> list[Report]:
    """This thread's live list. A head holds on to it, because a GPU's backward runs on another thread."""
    return _watching.reports


@contextmanager
def watch() -> Iterator[Report]:
    """Report on the modules that this thread calls. Run backward inside the block too, as hooks may read gradients."""
    report, reports = Report(is_planning=True), open_reports()
    reports.append(report)
    try:
        yield report
    finally:
        reports.remove(report)


_PASSED_OVER = os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep


def _is_library_file(path: str) -> bool:
    return f"-packages{os.sep}" in path or path.startswith(sysconfig.get_path("stdlib"))


def place_of(operation: str) -> str:
    """An operation, with the line outside torch that calls it. If that is a library's, also the user's own."""
    frames = traceback.walk_stack(_compat.current_frame())
    lines = [(frame.f_code.co_filename, line) for frame, line in frames]
    lines = [each for each in lines if not each[0].startswith(_PASSED_OVER)]
    if (node := _compat.current_node()) is not None:
        operation += f" in the backward of {node.name()}"
    if not lines:
        return operation
    source = linecache.getline(*lines[0]).strip()
    text = f"{operation} at {lines[0][0]}:{lines[0][1]}" + f" (`{source[:80]}`)" * bool(source)
    own = next((each for each in lines if not _is_library_file(each[0])), lines[0])
    return text if own is lines[0] else f"{text}, called from {own[0]}:{own[1]}"
