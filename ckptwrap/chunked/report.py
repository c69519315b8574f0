"""Tells a caller whether losses ran in chunks, and what forced the real logits."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass(eq=False)
class Report:
    """How many losses were computed in chunks, and the operations that needed real logits or their real gradient."""

    chunked: int = 0
    materialised: list[str] = field(default_factory=list)
    # Told the bytes of real logits before they are computed, and then those of what each operator makes of them.
    before_computing: Callable[[int], None] = lambda _: None
    after_reading: Callable[[int], None] = lambda _: None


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
    """Report on the heads that this thread calls. Run backward inside the block too, as hooks may read gradients."""
    report, reports = Report(), open_reports()
    reports.append(report)
    try:
        yield report
    finally:
        reports.remove(report)
