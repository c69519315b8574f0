"""Stands in for the memory that a call had allocated before its step's meter started."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

from ckptwrap.measure.meter import Meter, StorageMeter


class UnseenSpan(NamedTuple):
    """Estimated memory that the operators between two of autograd's sequence numbers hold for backward."""

    start: int
    stop: int
    nbytes: int
    is_even: bool  # whether backward frees it bit by bit, and not all at the end


class UnseenMemory:
    """Keeps an estimate on a meter and on one of its accounts, and takes it off as backward would free it."""

    def __init__(self, meter: StorageMeter, account: Meter) -> None:
        self._meter, self._account = meter, account
        self._spans: Sequence[UnseenSpan] = ()
        self._counted_bytes = 0

    def estimate(self, spans: Sequence[UnseenSpan]) -> None:
        """Replace the earlier estimate."""
        self._spans = spans
        self.reach(sys.maxsize)

    def reach(self, sequence_number: int) -> None:
        """Count only what is left when backward has got as far as the node with this number."""
        left = 0
        for start, stop, nbytes, is_even in self._spans:
            if start <= sequence_number:
                is_inside = is_even and sequence_number < stop
                left += nbytes * (sequence_number + 1 - start) // (stop - start) if is_inside else nbytes
        self._meter.add(self._account, left - self._counted_bytes)
        self._counted_bytes = left
