"""Every strategy for every block, with its bytes and cost, and the best choice among them for a budget."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ckptwrap.block_strategy import REPLAYED, UNWRAPPED, BlockStrategy, Tiles
from ckptwrap.planning.model import costs, slack, solver
from ckptwrap.planning.model.costs import Cost, Objective, UnwrappedTimes

_OPTIONS_IN_TRADE_OFF = 15_000

# A table's strategies offload to this, and a plan puts the real tier in its place. Ranks may each have their own.
SOME_TIER = "some tier"


class Row(NamedTuple):
    """What one strategy holds and costs for one block. The first two fields are as in `solver.Option`."""

    held_bytes: int
    peak_bytes: int
    cost: Cost
    offloaded_bytes: int = 0


class TierModel(NamedTuple):
    """What the planner knows of an offload tier."""

    bytes_per_second: float
    smallest_bytes: int


class Solution(NamedTuple):
    """A strategy for each block, with the predicted peak and cost."""

    strategies: dict[str, BlockStrategy]
    peak_bytes: int
    cost: Cost
    held_bytes: dict[str, int]
    slack_bytes: int = 0  # left free for the allocator, above `peak_bytes`

    @property
    def drift_bytes(self) -> int:
        """By how much a later step may pass a measured one."""
        return self.slack_bytes // slack.PER_DRIFT

    def strategy_of(self, block: str, tier: str | None, copy_inputs: bool = False) -> BlockStrategy:
        """The block's strategy, ready to run. One that the traced step skipped is replayed, if it runs later."""
        chosen = self.strategies.get(block, REPLAYED)
        return chosen._replace(offload=tier if chosen.offload else None, copy_inputs=copy_inputs)


class _SolverInput(NamedTuple):
    """The table as the solver takes it, for one weighting of costs and one amount of room for offloading."""

    reserve_bytes: int
    rows: list[list[tuple[BlockStrategy, Row]]]
    stages: solver.Stages


def _wrapped(strategies: dict[BlockStrategy, Row]) -> Iterator[tuple[BlockStrategy, Row]]:
    return (item for item in strategies.items() if item[0].wrapped)


@dataclass
class Table:
    """What each strategy would hold and cost for each block, as `rows[block][strategy]`.

    Blocks are in the order of their last call. A strategy with `chain=k` stands for a run of k blocks, which get
    `chain=1` to `chain=k` in a `Solution`.
    """

    rows: dict[str, dict[BlockStrategy, Row]]
    outside_peak_bytes: int  # before the first block and after its backward
    times: UnwrappedTimes = field(default_factory=UnwrappedTimes)
    typical_large_bytes: int = 0  # see `slack`
    _known_variants: dict[Objective, list] = field(default_factory=dict, init=False, repr=False)

    def __getstate__(self) -> dict:
        return {**vars(self), "_known_variants": {}}

    def _variants(self, objective: Objective) -> list[_SolverInput]:
        if objective not in self._known_variants:
            self._known_variants[objective] = self._list_variants(objective)
        return self._known_variants[objective]

    def _list_variants(self, objective: Objective) -> list[_SolverInput]:
        """The solver's inputs, for several amounts of room for the one call whose offload is always under way."""
        sizes = sorted({row.offloaded_bytes for strategies in self.rows.values() for row in strategies.values()} - {0})
        variants = []
        inputs = [r.offloaded_bytes for own in self.rows.values() for s, r in own.items() if s.keep is None]
        for reserve in {0, max(inputs, default=0), *sizes[:1], *sizes[:: max(1, len(sizes) // 3)], *sizes[-1:]}:
            listed = [
                [item for item in strategies.items() if item[1].offloaded_bytes <= reserve]
                for strategies in self.rows.values()
            ]
            for weights in objective.weights(self.times):
                stages = [
                    [solver.Option(r.held_bytes, r.peak_bytes, r.cost.weighted(weights), s.chain or 1) for s, r in own]
                    for own in listed
                ]
                variants.append(_SolverInput(reserve, listed, stages))
        return variants

    def only(self, allowed: Callable[[str, BlockStrategy], bool]) -> "Table":
        """A table of the allowed strategies.

        A block with no such strategy is replayed whole, or if it cannot be, keeps as little as it can.
        """
        rows = {
            block: {strategy: row for strategy, row in strategies.items() if allowed(block, strategy)}
            or dict([next(_wrapped(strategies))])
            for block, strategies in self.rows.items()
        }
        return replace(self, rows=rows)

    def with_tiles(self, tiles: Mapping[str, Tiles]) -> "Table":
        """This table with `tiles` in its strategies. A chain is dropped unless its blocks all have the same tiles."""
        names = list(self.rows)
        rows = {
            block: {
                strategy._replace(tiles=tiles.get(block)): row
                for strategy, row in self.rows[block].items()
                if all(tiles.get(later) == tiles.get(block) for later in names[index : index + strategy.chain])
            }
            for index, block in enumerate(names)
        }
        return replace(self, rows=rows)

    def joined(self, other: "Table") -> "Table":
        """This table with the strategies of another table of the same step added."""
        return replace(self, rows={block: other.rows.get(block, {}) | own for block, own in self.rows.items()})

    def without_chains_or_offload(self) -> "Table":
        """This table without the strategies that break a compiler's graph."""
        return self.only(lambda _, strategy: not (strategy.chain or strategy.offload))

    def holding_at_most(self, held_bytes: int, budget_bytes: int) -> "Table":
        """A table whose solutions for this budget also hold no more than `held_bytes` when forward ends."""
        rows, names = dict(self.rows), list(self.rows)
        for index, name in enumerate(names):
            rows[name] = {
                strategy: row._replace(peak_bytes=max(row.peak_bytes, row.held_bytes + budget_bytes - held_bytes))
                if index + (strategy.chain or 1) == len(names)
                else row
                for strategy, row in rows[name].items()
            }
        return replace(self, rows=rows)

    def predict(self, strategies: Mapping[str, BlockStrategy]) -> Solution:
        """The figures of a choice that has been made. A strategy that has no row counts as unwrapped."""
        names, chosen, index = list(self.rows), [], 0
        while index < len(names):
            own, strategy = self.rows[names[index]], strategies.get(names[index], REPLAYED)
            if strategy.chain or strategy not in own:
                chains = (strategies.get(name, REPLAYED).chain for name in names[index:])
                length = next((place for place, chain in enumerate(chains) if chain != place + 1), len(names) - index)
                fallback = next(_wrapped(own))[0] if strategy.wrapped and not strategy.keep else UNWRAPPED
                strategy = BlockStrategy(chain=length) if length and BlockStrategy(chain=length) in own else fallback
            chosen.append((index, strategy, own[strategy]))
            index += strategy.chain or 1
        reserve = max((row.offloaded_bytes for _, _, row in chosen), default=0)
        return self._solution(chosen, reserve)._replace(strategies=dict(strategies))

    def _solution(self, chosen: list[tuple[int, BlockStrategy, Row]], reserve_bytes: int) -> Solution:
        """Make a solution from the block index, strategy and row of each decision."""
        names, strategies, held, cost = list(self.rows), {}, {}, Cost()
        for index, strategy, row in chosen:
            for place, name in enumerate(names[index : index + (strategy.chain or 1)]):
                strategies[name] = strategy._replace(chain=strategy.chain and place + 1)
                held[name] = max(row.held_bytes, 0)
            cost = cost.plus(row.cost)
        peak = reserve_bytes + solver.peak_of([solver.Option(row.held_bytes, row.peak_bytes, 0) for *_, row in chosen])
        room = slack.slack_bytes(held, self.typical_large_bytes)
        return Solution(strategies, max(peak, self.outside_peak_bytes), cost, held, room)

    def floor_bytes(self) -> int:
        lowest = min(reserve + solver.floor(stages) for reserve, _, stages in self._variants(costs.FLOPS))
        return max(lowest, self.outside_peak_bytes)

    def solve(self, budget_bytes: int, objective: Objective, *, rough: bool = False) -> Solution | None:
        """The cheapest solution within the budget, or None.

        Leaves room for the allocator's slack, as far as the floor allows.
        """
        if self.typical_large_bytes and (sketch := self._solve(budget_bytes, costs.FLOPS, True)) is not None:
            room = max(budget_bytes - sketch.slack_bytes, self.floor_bytes())
            return (self._solve(room, objective, rough) or sketch)._replace(slack_bytes=sketch.slack_bytes)
        return self._solve(budget_bytes, objective, rough)

    def _solve(self, budget_bytes: int, objective: Objective, rough: bool) -> Solution | None:
        if budget_bytes < self.outside_peak_bytes:
            return None
        solutions = [
            self._solution([(index, *listed[index][number]) for index, number in chosen], reserve)
            for reserve, listed, stages in self._variants(objective)
            if (chosen := solver.solve(stages, budget_bytes - reserve, rough=rough)) is not None
        ]
        return min(solutions, key=lambda solution: objective.of_step(self.times, solution.cost), default=None)

    def trade_off(self, objective: Objective, points: int) -> list[Solution]:
        """Rough solutions from the floor up to the unwrapped peak. A deep model gets fewer, as each takes longer."""
        rows = (max(row for strategy, row in own.items() if not strategy.wrapped) for own in self.rows.values())
        unwrapped = [solver.Option(row.held_bytes, row.peak_bytes, 0) for row in rows]
        floor, options = self.floor_bytes(), sum(map(len, self.rows.values())) * len(objective.weights(self.times))
        count = min(points, max(1, _OPTIONS_IN_TRADE_OFF // max(options, 1)))
        budgets = np.linspace(floor, max(floor, solver.peak_of(unwrapped)), count)
        return [found for budget in budgets if (found := self._solve(int(budget), objective, True)) is not None]

    def lowest(self) -> Solution:
        solution = self._solve(self.floor_bytes(), costs.FLOPS, False)
        assert solution is not None
        return solution


def worst_case(tables: list[Table], budgets: list[int]) -> Table:
    """A table whose plans, at the first rank's budget, fit every rank's own."""
    if len(tables) == 1:
        return tables[0]
    shifts = [budgets[0] - budget for budget in budgets]
    order = list(dict.fromkeys(block for table in tables for block in table.rows))
    same_order = all(list(table.rows) == order for table in tables)
    merged = {}
    for block in order:
        known = [(table.rows[block], shift) for table, shift in zip(tables, shifts) if block in table.rows]
        merged[block] = {
            strategy: _worst(
                [
                    strategies[strategy]._replace(peak_bytes=strategies[strategy].peak_bytes + shift)
                    for strategies, shift in known
                ]
            )
            for strategy in known[0][0]
            if all(strategy in strategies for strategies, _ in known) and (same_order or not strategy.chain)
        }
    outside = max(table.outside_peak_bytes + shift for table, shift in zip(tables, shifts))
    return Table(merged, outside, max(table.times for table in tables), max(t.typical_large_bytes for t in tables))


def _worst(rows: list[Row]) -> Row:
    held, peak, each_cost, offloaded = zip(*rows)
    return Row(max(held), max(peak), Cost(*map(max, zip(*each_cost))), max(offloaded))
