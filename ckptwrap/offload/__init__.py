"""Move what a region holds for backward to host memory or a disk, and bring it back in time."""

from .measure import bandwidth
from .store import Ticket, put
from .tiers import MIN_BYTES, resolve_tier, would_move

__all__ = ["MIN_BYTES", "Ticket", "bandwidth", "put", "resolve_tier", "would_move"]
