"""The output head and its cross-entropy, a chunk of tokens at a time, so that the full logits never exist."""

from ckptwrap.chunked.finding import find_heads, why_not
from ckptwrap.chunked.head import ChunkedHead
from ckptwrap.chunked.lazy import is_lazy
from ckptwrap.chunked.report import Report, open_reports, watch

__all__ = ["ChunkedHead", "Report", "find_heads", "is_lazy", "open_reports", "watch", "why_not"]
