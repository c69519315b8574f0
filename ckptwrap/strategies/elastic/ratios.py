"""Finds the highest memory ratio that measured steps show to fit. It works on plain numbers, without torch.

At one size, unwrapping a block adds at most the bytes that it dropped, so a step bounds the peak at every ratio.
`growth` carries those bounds over to other sizes.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ckptwrap._pickling import pickled_as
from ckptwrap.planning.model import growth

_MARGIN = 1.02  # allocators round, and a checkpointed call holds a little state of its own


@pickled_as("measured step")
class MeasuredStep(NamedTuple):
    """What the controller remembers of one step."""

    size: float
    peak_bytes: int
    dropped: tuple[tuple[float, int], ...]  # per checkpointed block: the least ratio that unwraps it, and its bytes
    excess: float  # the peak over its bound, if it broke that, and else 1

    def to_list(self) -> list[Any]:
        return [self.size, self.peak_bytes, [list(block) for block in self.dropped], self.excess]

    @classmethod
    def from_list(cls, data: Any) -> "MeasuredStep":
        size, peak_bytes, dropped, excess = data
        sample = cls(float(size), int(peak_bytes), tuple((float(r), int(n)) for r, n in dropped), float(excess))
        in_range = 0 < sample.size < math.inf and sample.peak_bytes >= 0 and 1 <= sample.excess < math.inf
        if not in_range or not all(0 < ratio <= 1 and nbytes >= 0 for ratio, nbytes in sample.dropped):
            raise ValueError(f"a sample is out of range: {data!r:.80}")
        return sample


def peak_bounds(samples: Sequence[MeasuredStep], size: float, ratios: Sequence[float]) -> np.ndarray:
    """Return an upper bound on the peak at each of the ascending `ratios`. Without samples, each is infinite."""
    added = np.zeros((len(samples), len(ratios) + 1))
    for row, sample in zip(added, samples):
        row[0] = sample.peak_bytes
        if sample.dropped:
            thresholds, nbytes = zip(*sample.dropped)
            np.add.at(row, np.searchsorted(ratios, thresholds), nbytes)
    peaks = added.cumsum(1)[:, :-1]
    first, first_weight, second, second_weight = growth.bounds([((sample.size,),) for sample in samples], ((size,),))
    return (first_weight[:, None] * peaks[first] + second_weight[:, None] * peaks[second]).min(0, initial=np.inf)


def highest_ratio(samples: Sequence[MeasuredStep], size: float, budget_bytes: int) -> float:
    """Return the highest ratio that is known to fit, or 0. A step that passed its bound widens the margin."""
    ratios = sorted({ratio for sample in samples for ratio, _ in sample.dropped} | {1.0})
    margin = _MARGIN * max((sample.excess for sample in samples), default=1)
    bounds = peak_bounds(samples, size, ratios)
    return max((ratio for ratio, bound in zip(ratios, bounds) if bound * margin <= budget_bytes), default=0.0)
