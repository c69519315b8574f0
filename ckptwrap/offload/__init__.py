"""Move what a region holds for backward to host memory or a disk, and bring it back in time."""

from ckptwrap.offload.speed import bandwidth
from ckptwrap.offload.store import Ticket, put
from ckptwrap.offload.tiers import MIN_BYTES, resolve_tier, would_move

__all__ = ["MIN_BYTES", "Ticket", "bandwidth", "put", "resolve_tier", "would_move"]
