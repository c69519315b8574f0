"""Memory against batch size: bounds for a batch that has not been traced, from batches that have.

Memory is taken to be a polynomial of degree at most two in the batch's dimensions, with no negative terms. Then
it is convex, so the line between a smaller and a larger batch lies above it; and it grows no faster than the square.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ckptwrap.planning.model.costs import Cost
from ckptwrap.planning.model.table import Row, Table

Shapes = tuple[tuple[int, ...], ...]  # of a batch's tensors

_LOOSE = 1.12  # a bound that is for a batch this much larger is worth a new trace
_WIDE = 1.5  # and so is a line whose ends are both this far away


@dataclass
class TracedBatch:
    shapes: Shapes
    table: Callable[[], Table]


class Forecast(NamedTuple):
    bound: Table
    guess: Table  # as if memory grew in proportion
    is_loose: bool


def volume(shapes: Shapes) -> int:
    return max(1, sum(map(math.prod, shapes)))


def _growth(start: Shapes, end: Shapes) -> float:
    pairs = (zip(a, b) for a, b in zip(start, end))
    return max((math.prod(max(new / max(old, 1), 1) for old, new in pair) for pair in pairs), default=1)


def forecast(samples: list[TracedBatch], shapes: Shapes) -> Forecast:
    size = volume(shapes)
    below = [sample for sample in samples if _growth(shapes, sample.shapes) == 1]
    above = [sample for sample in samples if _growth(sample.shapes, shapes) == 1]
    if below and above:
        low = max(below, key=lambda sample: volume(sample.shapes))
        high = min(above, key=lambda sample: volume(sample.shapes))
        ends = zip(sum(low.shapes, ()), sum(shapes, ()), sum(high.shapes, ()))
        share = max(((at - start) / (end - start) for start, at, end in ends if end > start), default=0.0)
        table = blend(low.table(), 1 - share, high.table(), share)
        small, large = volume(low.shapes), volume(high.shapes)
        is_loose = min(size / small, large / size) > _WIDE or small + share * (large - small) > _LOOSE * size
        return Forecast(table, table, is_loose)
    nearest = min(samples, key=lambda sample: volume(sample.shapes) * _growth(sample.shapes, shapes) ** 2)
    table, growth, known = nearest.table(), _growth(nearest.shapes, shapes), volume(nearest.shapes)
    bound, guess = blend(table, growth**2, table, 0), blend(table, size / known, table, 0)
    return Forecast(bound, guess, known * growth**2 > _LOOSE * size)


def blend(first: Table, a: float, second: Table, b: float) -> Table:
    """`a` times one plus `b` times the other. A block that ran in only one is left out, and gets the floor."""

    def mix(x: float, y: float) -> int:
        return math.ceil(a * x + b * y)

    def row(x: Row, y: Row) -> Row:
        cost = Cost(*(a * p + b * q for p, q in zip(x.cost, y.cost)))
        cost = Cost(*cost[:3], x.cost.host_forward_seconds, x.cost.host_backward_seconds)  # whatever the size
        moved = mix(x.offloaded_bytes, y.offloaded_bytes)
        return Row(mix(x.held_bytes, y.held_bytes), mix(x.peak_bytes, y.peak_bytes), cost, moved)

    same_order = list(first.rows) == list(second.rows)
    rows = {
        block: {
            strategy: row(x, others[strategy])
            for strategy, x in strategies.items()
            if strategy in others and (same_order or not strategy.chain)
        }
        for block, strategies in first.rows.items()
        if (others := second.rows.get(block)) is not None
    }
    times = first.times._replace(forward_seconds=a * first.times.forward_seconds + b * second.times.forward_seconds)
    typical = mix(first.typical_large_bytes, second.typical_large_bytes)
    return Table(rows, mix(first.outside_peak_bytes, second.outside_peak_bytes), times, typical)
