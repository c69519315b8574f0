"""A table for a batch that has not been traced, from those of batches that have, by one of the bounds of `growth`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ckptwrap.planning.model import growth
from ckptwrap.planning.model.costs import Cost
from ckptwrap.planning.model.growth import Shapes
from ckptwrap.planning.model.table import Row, Table

_LOOSE = 1.12  # a bound that is for a batch this much larger is worth a new trace
_WIDE = 1.5  # and so is a line whose ends are both this far away


@dataclass
class TracedBatch:
    """A batch that has been traced. Its table is made when it is first needed."""

    shapes: Shapes
    table: Callable[[], Table]


class Forecast(NamedTuple):
    """An upper bound on a batch's table, a likelier one, and whether tracing the batch would tell much more."""

    bound: Table
    guess: Table  # as if memory grew in proportion
    is_loose: bool


def volume(shapes: Shapes) -> float:
    return max(1, sum(map(math.prod, shapes)))


def forecast(batches: list[TracedBatch], shapes: Shapes) -> Forecast:
    """By the line between the nearest smaller and larger batch if there is one, or else by the nearest batch."""
    size, volumes = volume(shapes), [volume(batch.shapes) for batch in batches]
    first, first_weight, second, second_weight = growth.bounds([batch.shapes for batch in batches], shapes)
    if lines := range(len(batches), len(first)):
        line = max(lines, key=lambda k: (volumes[first[k]], -volumes[second[k]]))
        low, high, along = first[line], second[line], float(second_weight[line])
        table = blend(batches[low].table(), 1 - along, batches[high].table(), along)
        small, large = volumes[low], volumes[high]
        is_loose = min(size / small, large / size) > _WIDE or small + along * (large - small) > _LOOSE * size
        return Forecast(table, table, is_loose)
    nearest = min(range(len(batches)), key=lambda k: volumes[k] * first_weight[k])
    table, factor, known = batches[nearest].table(), float(first_weight[nearest]), volumes[nearest]
    return Forecast(
        blend(table, factor, table, 0), blend(table, size / known, table, 0), known * factor > _LOOSE * size
    )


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
