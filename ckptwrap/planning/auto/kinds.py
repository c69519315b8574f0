"""Plans for the batches of one kind of call, from the traces of a few and from what later calls have shown."""

import dataclasses
import functools
from collections.abc import Hashable, MutableMapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ckptwrap.block_strategy import REPLAYED, UNWRAPPED
from ckptwrap.measure.trace import Trace
from ckptwrap.planning.fit import tier_model
from ckptwrap.planning.model import costs
from ckptwrap.planning.model.analysis import Analysis
from ckptwrap.planning.model.candidates import Candidates, candidates_for
from ckptwrap.planning.model.forecast import BlockFigures, CallFigures, Forecast, TracedBatch, forecast, volume
from ckptwrap.planning.model.growth import Shapes
from ckptwrap.planning.model.sharing import Load, Room
from ckptwrap.planning.model.table import Solution, Table
from ckptwrap.planning.model.tabulation import table_for
from ckptwrap.wrapper import Wrapper

_MOST_TRACES = 32
_MOST_CHOICES = 256
_MOST_TABLES = 4
_EXACT_SIZES = 64  # beyond this many, sizes are rounded up by at most a 32nd, so that most need no new solution
_STALE_CANDIDATES = 1.5  # what is worth keeping shifts as batches grow
_UNEVEN_GROWTH = 1.5  # kept results may grow by more than the average of what a block saves
_NOTICED = 1.02  # a trace must be this much above the forecast to replace the earlier ones
_TOLERANCE = 0.005  # of the room, by which a call may pass its forecast unnoticed
_AMPLE = 8  # with this many times the room that it needs, a call's unwrapped blocks are not watched
_BYTES_PER_OUTSIDE_ELEMENT = 8  # a result and its gradient
# Each plan costs a compilation. So one serves for as long as it fits, and later ones leave room for larger batches.
_SPARE_USED_BY_COMPILED_PLANS = (1.0, 0.9, 0.6, 0.3)


def remember(table: MutableMapping, key: Hashable, value: Any, most: int) -> Any:
    """Add to a table of limited size, from which the oldest entry goes."""
    table.pop(key, None)
    if len(table) >= most:
        del table[next(iter(table))]
    table[key] = value
    return value


class Limits(NamedTuple):
    """The most that a block may show, over all its calls, while the plan still holds."""

    input_elements: float
    saved_elements: float
    is_watched: bool  # even if it is unwrapped, where counting its saves takes hooks


class Outlook(NamedTuple):
    """What is expected of one size of batch, whatever its plan."""

    forecast: Forecast
    floor: Load  # with every block replayed
    unwrapped: Load
    added_bytes: int  # to every predicted peak, since measured ones differ
    times: costs.UnwrappedTimes

    def load(self, solution: Solution) -> Load:
        resting = self.floor.resting_bytes + sum(solution.held_bytes.values())
        return Load(resting, max(solution.peak_bytes - resting, 0))


@dataclass(frozen=True)
class Choice:
    """How one call runs. Without an `outlook` nothing is known of it, and every block is replayed."""

    solution: Solution = dataclasses.field(default_factory=lambda: Solution({}, 0, costs.Cost(), {}))
    wrappers: dict[str, Wrapper] = dataclasses.field(default_factory=dict)
    outlook: Outlook | None = None
    limits: dict[str, Limits] = dataclasses.field(default_factory=dict)
    outside_limit: float = float("inf")  # in elements
    is_traced: bool = False
    is_over: bool = False  # even the floor is above its room
    variant: int = 0  # numbers the plans that have been compiled


class KindPlanner:
    """The traces of one kind of call, and the corrections that its other calls have called for."""

    def __init__(self, minimize: str, tier: str | None, device: torch.device, is_compiled: bool) -> None:
        self.objective, self._tier, self._tier_model = costs.objective_named(minimize), tier, tier_model(tier, device)
        self.is_compiled = is_compiled
        self.batches: list[TracedBatch] = []
        self.traces = 0
        self.is_being_traced = False
        self.is_in_doubt = False  # so the next call replays every block, and is traced
        self.growth = 1.0  # the most by which a block has passed its forecast
        self.outside_elements = 0.0  # the same for what lies outside, per element of the batch
        self.logits_bytes = 0.0
        self.unplanned: set[str] = set()  # blocks that have run, but not in a traced call
        self._shortfall: float | None = None  # of predicted peaks, as a share of the floor's
        self._reads_values: set[str] = set()
        self._candidates: Candidates = {}
        self._candidates_volume = 0.0
        self._compiled: list[Solution] = []
        self._traced_tables: dict[int, Table] = {}
        self._tables: dict[Shapes, Table] = {}
        self._outlooks: dict[Shapes, Outlook] = {}
        self._choices: dict[Hashable, Choice] = {}

    def reconsider(self) -> None:
        """After a correction."""
        for known in (self._tables, self._outlooks, self._choices):
            known.clear()

    def learn(
        self, shapes: Shapes, trace: Trace, blocks: dict[str, BlockFigures], call: CallFigures, is_partial: bool
    ) -> None:
        analysis, number = Analysis(trace), self.traces
        self.traces += 1
        self._reads_values |= {each.block for each in trace.calls if each.reads_values}
        if volume(shapes) > _STALE_CANDIDATES * self._candidates_volume and not self._compiled:
            self._candidates = candidates_for(trace, [self.objective.of_operator])
            self._candidates_volume = volume(shapes)
            self._traced_tables.clear()
        table = functools.partial(self._traced_table, number, analysis)
        batch = TracedBatch(shapes, table, blocks, call, is_partial)
        if self.is_in_doubt and self.batches:
            self._settle_doubt(batch)
        else:
            self.batches = [*(known for known in self.batches if known.shapes != shapes), batch]
        self.is_in_doubt = False
        self.reconsider()

    def _traced_table(self, number: int, analysis: Analysis) -> Table:
        if number not in self._traced_tables:
            self._traced_tables[number] = table_for(
                analysis.trace, self._candidates, analysis.baseline, self._tier_model
            )
        return self._traced_tables[number]

    def _settle_doubt(self, batch: TracedBatch) -> None:
        """A trace that shows more than the earlier ones replaces them. What it does not explain stays corrected for."""
        old = forecast(self.batches, batch.shapes).guess
        before, now = (_extremes(table) for table in (old.table(), batch.table()))
        if all(new.peak_bytes < _NOTICED * known.peak_bytes for new, known in zip(now, before)):
            return
        was, size = old.blocks(), volume(batch.shapes)
        ratios = [_growth(was[name], own) for name, own in batch.blocks.items() if name in was]
        self.growth = max(self.growth / max(ratios, default=1), 1.0)
        is_explained = self.outside_elements * size <= _NOTICED * batch.call.outside_elements
        if is_explained and self.logits_bytes * size <= _NOTICED * batch.call.logits_bytes:
            self._shortfall = None
        elif self._shortfall is not None:
            self._shortfall = (1 + self._shortfall) * before[0].peak_bytes / now[0].peak_bytes - 1
        self.batches, self.unplanned = [batch], set()

    def correct(self, shapes: Shapes, measured_bytes: int, predicted_bytes: int) -> None:
        """Later peaks are predicted by the largest error so far. Only a compiler makes them lower than traced."""
        outlook = self.outlook(shapes)
        floor = max(sum(outlook.floor) - outlook.added_bytes, 1)
        shortfall = (measured_bytes - predicted_bytes + outlook.added_bytes) / floor
        if self._shortfall is None and self.is_compiled:
            self._shortfall = shortfall
            self.reconsider()
        elif shortfall > (self._shortfall or 0) + _TOLERANCE:
            self._shortfall = shortfall
            self.reconsider()

    def rounded(self, shapes: Shapes) -> Shapes:
        if len(self._outlooks) < _EXACT_SIZES or shapes in self._outlooks:
            return shapes

        def up(size: float, traced: tuple[float, ...]) -> float:
            step = 1 << max(int(size).bit_length() - 6, 0)
            return min([-(-size // step) * step, *(known for known in traced if known >= size)])

        known = zip(*(batch.shapes for batch in self.batches))
        return tuple(tuple(map(up, shape, zip(*traced))) for shape, traced in zip(shapes, known))

    def table(self, shapes: Shapes) -> Table:
        """The upper bound, before `added_bytes`."""
        if shapes not in self._tables:
            mix = forecast(self.batches, shapes).bound.times(1 + _UNEVEN_GROWTH * (self.growth - 1))
            remember(self._tables, shapes, mix.table(), _MOST_TABLES)
        return self._tables[shapes]

    def outlook(self, shapes: Shapes) -> Outlook:
        if (known := self._outlooks.get(shapes)) is not None:
            return known
        expected, table = forecast(self.batches, shapes), self.table(shapes)
        replayed, unwrapped = _extremes(table)
        added = int((self._shortfall or 0) * replayed.peak_bytes)
        resting = int(self.growth * expected.bound.call().resting_bytes)
        floor = Load(resting, max(replayed.peak_bytes + added - resting, 0))
        outlook = Outlook(expected, floor, floor, added, table.times)
        outlook = outlook._replace(unwrapped=outlook.load(_raised(unwrapped, added)))
        return remember(self._outlooks, shapes, outlook, _MOST_CHOICES)

    def predict(self, shapes: Shapes, strategies: dict) -> Solution:
        return _raised(self.table(shapes).predict(strategies), self.outlook(shapes).added_bytes)

    def all_replayed(self, shapes: Shapes, *, is_traced: bool) -> Choice:
        if not self.batches:
            return Choice(is_traced=is_traced)
        return Choice(self.predict(shapes, {}), outlook=self.outlook(shapes), is_traced=is_traced)

    @property
    def may_trace(self) -> bool:
        return self.traces < _MOST_TRACES and not self.is_being_traced

    def choose(self, shapes: Shapes, room: Room, *, is_whole: bool) -> Choice:
        """`is_whole` if the meter has run since the call began."""
        if self.is_in_doubt and self.traces < _MOST_TRACES:
            return self.all_replayed(shapes, is_traced=self.may_trace)
        is_due = is_whole and any(batch.is_partial and batch.shapes == shapes for batch in self.batches)
        if not is_due and (known := self._choices.get((shapes, room))) is not None:
            return known
        outlook = self.outlook(shapes)
        solution, variant = self._solve_compiled(shapes, room) if self.is_compiled else (self._solve(shapes, room), 0)
        is_free = solution is not None and not any(strategy.wrapped for strategy in solution.strategies.values())
        if (is_due or (outlook.forecast.is_loose and not is_free)) and self.may_trace:
            if not self.is_compiled and (traced := self._solve(shapes, room, traceable=True)) is not None:
                return dataclasses.replace(self._choice(shapes, traced, room), is_traced=True)
            if self.is_compiled or solution is None and self._might_fit(outlook, room):
                return self.all_replayed(shapes, is_traced=True)
        if solution is None:
            lowest = outlook.forecast.guess.table().lowest()
            is_over = lowest.peak_bytes + outlook.added_bytes > room.peak_bytes
            choice = self._choice(shapes, _raised(lowest, outlook.added_bytes), room)
            choice = dataclasses.replace(choice, is_over=is_over, variant=-1)
        else:
            choice = dataclasses.replace(self._choice(shapes, solution, room), variant=variant)
        return choice if self.is_being_traced else remember(self._choices, (shapes, room), choice, _MOST_CHOICES)

    @staticmethod
    def _might_fit(outlook: Outlook, room: Room) -> bool:
        """Whether a traced call, which cannot chain or offload, is likely to."""
        return outlook.forecast.guess.table().predict({}).peak_bytes + outlook.added_bytes <= room.peak_bytes

    def _solve(self, shapes: Shapes, room: Room, *, traceable: bool = False) -> Solution | None:
        table, target = self.table(shapes), room.peak_bytes - self.outlook(shapes).added_bytes
        if traceable:
            table = table.only(lambda _, strategy: strategy in (REPLAYED, UNWRAPPED))
        elif self.is_compiled and sum(self.outlook(shapes).floor) <= room.peak_bytes:
            table = table.within_one_graph()
        if room.held_bytes is not None:
            table = table.holding_at_most(room.held_bytes, target)
        solution = table.solve(target, self.objective, rough=True)
        return solution and self.predict(shapes, solution.strategies)

    def _solve_compiled(self, shapes: Shapes, room: Room) -> tuple[Solution | None, int]:
        """The best plan that has been compiled and fits, or else a new one. Also its number; the floor's is 0."""
        outlook = self.outlook(shapes)
        fitting = [
            (solution, number)
            for number, solution in enumerate((self.predict(shapes, known.strategies) for known in self._compiled), 1)
            if solution.peak_bytes + solution.slack_bytes <= room.peak_bytes
            and (room.held_bytes is None or sum(solution.held_bytes.values()) <= max(room.held_bytes, 0))
        ]
        if fitting:
            return min(fitting, key=lambda pair: self.objective.of_step(outlook.times, pair[0].cost))
        spare = room.peak_bytes - sum(outlook.floor)
        if len(self._compiled) == len(_SPARE_USED_BY_COMPILED_PLANS):
            return self.predict(shapes, {}) if spare >= 0 else None, 0
        if outlook.forecast.is_loose and self.may_trace:
            return None, 0
        unused = int(max(spare, 0) * (1 - _SPARE_USED_BY_COMPILED_PLANS[len(self._compiled)]))
        if (solution := self._solve(shapes, room._replace(peak_bytes=room.peak_bytes - unused))) is not None:
            self._compiled.append(solution)
        return solution, len(self._compiled)

    def wrappers_for(self, solution: Solution) -> dict[str, Wrapper]:
        return {name: Wrapper(solution.strategy_of(name, self._tier), name) for name in solution.strategies}

    def _choice(self, shapes: Shapes, solution: Solution, room: Room) -> Choice:
        outlook = self.outlook(shapes)
        # What is left of the room may be used up before anything needs to change.
        spare = max(room.peak_bytes - solution.peak_bytes, 0) * (room.held_bytes is None) + _TOLERANCE * room.peak_bytes
        factor = self.growth * (1 + max(spare / max(_UNEVEN_GROWTH * sum(outlook.unwrapped), 1), _TOLERANCE))
        blocks, is_ample = outlook.forecast.bound.blocks(), factor > _AMPLE
        limits = {
            name: Limits(
                factor * own.input_elements,
                own.weight_elements + factor * (own.saved_elements - own.weight_elements),
                not is_ample and (index == 0 or name in self._reads_values),
            )
            for index, (name, own) in enumerate(blocks.items())
        }
        outside = max(outlook.forecast.bound.call().outside_elements, self.outside_elements * volume(shapes))
        outside_limit = self.growth * outside + spare / _BYTES_PER_OUTSIDE_ELEMENT
        return Choice(solution, self.wrappers_for(solution), outlook, limits, outside_limit)


def _extremes(table: Table) -> tuple[Solution, Solution]:
    """With every block replayed, and with none."""
    return table.predict({}), table.predict(dict.fromkeys(table.rows, UNWRAPPED))


def _raised(solution: Solution, nbytes: int) -> Solution:
    return solution._replace(peak_bytes=solution.peak_bytes + nbytes)


def _growth(old: BlockFigures, new: BlockFigures) -> float:
    saved = (new.saved_elements - new.weight_elements) / max(old.saved_elements - old.weight_elements, 1)
    return max(saved, new.input_elements / max(old.input_elements, 1))
