"""Runs the output head with its losses, and tiled submodules, a chunk of tokens at a time."""

from ckptwrap.chunked.chunking import Chunking
from ckptwrap.chunked.finding import find_heads, find_tileable, why_not
from ckptwrap.chunked.head import ChunkedHead, take_scoring_bytes
from ckptwrap.chunked.lazy.tensor import is_lazy
from ckptwrap.chunked.report import Report, open_reports, watch

__all__ = [
    "ChunkedHead",
    "Chunking",
    "Report",
    "find_heads",
    "find_tileable",
    "is_lazy",
    "open_reports",
    "take_scoring_bytes",
    "watch",
    "why_not",
]
