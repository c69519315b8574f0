"""Every way of running every block, with its bytes and cost, and the best choice among them for a budget."""

import collections
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ckptwrap.planning import costs, footprint, solver
from ckptwrap.planning.costs import Cost, Objective
from ckptwrap.planning.menu import Menu
from ckptwrap.planning.trace import NEVER, Call, Trace

_OPTIONS_IN_TRADE_OFF = 15_000


@dataclass(frozen=True)
class Way:
    wrapped: bool = True
    keep: frozenset[str] | None = None
    offloaded: bool = False
    chain: int = 0  # this block's place in a run of chained calls


UNWRAPPED, WHOLE = Way(wrapped=False), Way()


class Row(NamedTuple):
    held_bytes: int
    peak_bytes: int
    cost: Cost
    offloaded_bytes: int = 0


class Tier(NamedTuple):
    bytes_per_second: float
    overlaps: bool  # with compute; on a CPU the writer takes the same cores
    smallest_bytes: int


class Solution(NamedTuple):
    ways: dict[str, Way]
    peak_bytes: int
    cost: Cost
    held_bytes: dict[str, int]


@dataclass
class Table:
    """`rows[block][way]`, blocks in the order of their last call. A way with `chain=k` stands for k blocks."""

    rows: dict[str, dict[Way, Row]]
    outside_peak_bytes: int  # before the first block and after its backward

    def _variants(self, objective: Objective) -> list[tuple[int, list[list[tuple[Way, Row]]], solver.Stages]]:
        """One call's offloaded bytes are always on the move, so room is set aside for the largest allowed."""
        sizes = sorted({row.offloaded_bytes for ways in self.rows.values() for row in ways.values()} - {0})
        variants = []
        for reserve in {0, *sizes[:1], *sizes[:: max(1, len(sizes) // 3)], *sizes[-1:]}:
            listed = [
                [item for item in ways.items() if item[1].offloaded_bytes <= reserve] for ways in self.rows.values()
            ]
            stages = [
                [solver.Option(r.held_bytes, r.peak_bytes, objective.of_cost(r.cost), w.chain or 1) for w, r in items]
                for items in listed
            ]
            variants.append((reserve, listed, stages))
        return variants

    def floor_bytes(self) -> int:
        lowest = min(reserve + solver.floor(stages) for reserve, _, stages in self._variants(costs.FLOPS))
        return max(lowest, self.outside_peak_bytes)

    def solve(self, budget_bytes: int, objective: Objective, *, rough: bool = False) -> Solution | None:
        if budget_bytes < self.outside_peak_bytes:
            return None
        names, solutions = list(self.rows), []
        for reserve, listed, stages in self._variants(objective):
            if (chosen := solver.solve(stages, budget_bytes - reserve, rough=rough)) is None:
                continue
            ways, held, cost = {}, {}, Cost()
            for index, number in chosen:
                way, row = listed[index][number]
                for place, name in enumerate(names[index : index + (way.chain or 1)]):
                    ways[name], held[name] = replace(way, chain=way.chain and place + 1), max(row.held_bytes, 0)
                cost = cost.plus(row.cost)
            peak = reserve + solver.peak_of([stages[index][number] for index, number in chosen])
            solutions.append(Solution(ways, max(peak, self.outside_peak_bytes), cost, held))
        return min(solutions, key=lambda solution: objective.of_cost(solution.cost), default=None)

    def trade_off(self, objective: Objective, points: int) -> list[Solution]:
        """Rough solutions from the floor up to the unwrapped peak. Fewer for a deep model, as each takes longer."""
        unwrapped = [
            solver.Option(row.held_bytes, row.peak_bytes, 0) for row in (w[UNWRAPPED] for w in self.rows.values())
        ]
        floor, options = self.floor_bytes(), sum(map(len, self.rows.values()))
        count = min(points, max(2, _OPTIONS_IN_TRADE_OFF // max(options, 1)))
        budgets = np.linspace(floor, max(floor, solver.peak_of(unwrapped)), count)
        return [found for budget in budgets if (found := self.solve(int(budget), objective, rough=True)) is not None]

    def lowest(self) -> Solution:
        solution = self.solve(self.floor_bytes(), costs.FLOPS)
        assert solution is not None
        return solution


def footprint_of(call: Call, way: Way) -> footprint.Footprint:
    if not way.wrapped:
        return footprint.unwrapped(call)
    if way.keep is None or call.is_opaque:
        return footprint.whole(call)
    return footprint.selective(call, frozenset(i for i, result in call.results.items() if result.name in way.keep))


class _Measured(NamedTuple):
    row: Row
    early_peak_bytes: int  # up to its replay
    late_peak_bytes: int
    movable: list[int]  # sizes of what it holds


def table_for(trace: Trace, menu: Menu, baseline: np.ndarray, tier: Tier | None = None) -> Table:
    calls, length = trace.calls, len(baseline)
    starts = [*(call.start for call in calls), trace.backward_start]
    ends = [trace.backward_start] * (len(calls) + 1)  # of each call's backward
    for index in reversed(range(len(calls))):
        done = (save.released for save in calls[index].saves if save.opened != NEVER and save.released != NEVER)
        ends[index] = min(max(ends[index + 1], max(done, default=0) + 1), length)

    def measure(index: int, way: Way) -> _Measured:
        call, own = calls[index], footprint_of(calls[index], way)
        forward = baseline[starts[index] : starts[index + 1]] + own.over(starts[index], starts[index + 1])
        backward = baseline[ends[index + 1] : ends[index]] + own.over(ends[index + 1], ends[index])
        split = min(footprint.first_opened(call), ends[index]) - ends[index + 1]
        early = int(max(forward.max(initial=0), backward[: max(split, 0)].max(initial=0)))
        late = int(backward[max(split, 0) :].max(initial=0))
        held = max(own.at(starts[index + 1]), own.at(ends[min(index + 2, len(calls))]))
        if not way.wrapped:
            cost = Cost()
        elif way.keep is None or call.is_opaque:
            cost = costs.of_whole(call, own.replayed)
        else:
            cost = costs.of_selective(call, own.replayed, own.kept)
        movable = [call.results[i].kept_bytes for i in own.kept if call.results[i].died <= call.end]
        return _Measured(Row(held, max(early, late), cost), early, late, [*movable, call.input_bytes])

    positions = collections.defaultdict(list)
    for index, call in enumerate(calls):
        positions[call.block].append(index)
    rows: dict[str, dict[Way, Row]] = {}
    wholes: dict[int, _Measured] = {}
    for block, indices in sorted(positions.items(), key=lambda item: item[1][-1]):
        rows[block] = {}
        for way in (UNWRAPPED, WHOLE, *(Way(keep=keep) for keep in menu.get(block, ()))):
            measured = [measure(index, way) for index in indices]
            rows[block][way] = _in_turn([item.row for item in measured])
            if way == WHOLE and len(indices) == 1:
                wholes[indices[0]] = measured[0]
            if tier is not None and way.wrapped:
                moved = [_offloaded(calls[index], item, tier) for index, item in zip(indices, measured)]
                if any(row.offloaded_bytes for row in moved):
                    rows[block][replace(way, offloaded=True)] = _in_turn(moved)
    for first in wholes:
        rows[calls[first].block].update(_chains(calls, wholes, first))
    outside = max(baseline[: starts[0]].max(initial=0), baseline[ends[0] :].max(initial=0))
    return Table(rows, int(outside))


def _in_turn(rows: list[Row]) -> Row:
    """Several calls of one block."""
    total = rows[0]
    for row in rows[1:]:
        total = Row(
            total.held_bytes + row.held_bytes,
            max(total.peak_bytes, total.held_bytes + row.peak_bytes),
            total.cost.plus(row.cost),
            max(total.offloaded_bytes, row.offloaded_bytes),
        )
    return total


def _offloaded(call: Call, measured: _Measured, tier: Tier) -> Row:
    nbytes, row = sum(size for size in measured.movable if size >= tier.smallest_bytes), measured.row
    hidden = sum(operator.seconds for operator in call.operators) + call.opaque_seconds if tier.overlaps else 0.0
    cost = row.cost.plus(costs.of_transfer(nbytes, tier.bytes_per_second, hidden))
    return Row(row.held_bytes - nbytes, row.peak_bytes, cost, nbytes)


def _chains(calls: list[Call], wholes: dict[int, _Measured], first: int) -> dict[Way, Row]:
    """Runs that start at `first`. All but the last call of one are replayed to their end, before the last."""
    rows = {}
    longest = max(8, 2 * math.isqrt(len(calls)))
    peak, cost = wholes[first].row.peak_bytes, Cost()
    dropped = filled = 0
    for index in range(first + 1, first + longest):
        if index not in wholes or not calls[index].linked_bytes or calls[index].is_opaque or calls[index - 1].is_opaque:
            break
        previous, length = calls[index - 1], index - first + 1
        cost = cost.plus(_full_replay(previous))
        filled += sum(r.nbytes for i in footprint.releases(previous) if not (r := previous.results[i]).is_output)
        early = wholes[index].early_peak_bytes - dropped
        dropped += calls[index].linked_bytes
        peak = max(peak, early, wholes[index].late_peak_bytes + filled)
        if length <= 4 or length % (1 << (length.bit_length() - 2)) == 0:  # 2, 3, 4, 6, 8, 12, 16, ...
            rows[Way(chain=length)] = Row(-dropped, peak, cost.plus(wholes[index].row.cost))
    return rows


def _full_replay(call: Call) -> Cost:
    return costs.of_whole(call, call.operators)
