"""One call of a model under `autofit`: runs its blocks by the plan, and reacts if they pass the forecast."""

import collections
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ckptwrap import _compat
from ckptwrap.adaptive.kinds import Choice, KindPlanner, Limits
from ckptwrap.adaptive.prediction.evidence import Evidence, Outlook
from ckptwrap.adaptive.prediction.forecast import BlockFigures, CallFigures, figures_of
from ckptwrap.adaptive.prediction.sharing import Load, Room
from ckptwrap.block_strategy import REPLAYED, BlockStrategy
from ckptwrap.engine.counting import call_counting_saves
from ckptwrap.engine.options import NO_OPTIONS, CallOptions
from ckptwrap.engine.recorded.region import RecordedRegion
from ckptwrap.measure.live.describing import Batch
from ckptwrap.measure.live.step import LiveCall, LiveStep, UnseenSpan
from ckptwrap.measure.trace import Trace
from ckptwrap.measure.tracing.tracer import Tracer
from ckptwrap.planning.model.growth import Shapes
from ckptwrap.wrapper import Wrapper

_WORTH_A_TRACE = 1.15  # growth beyond the last that was allowed for
_HEADROOM = 1.02  # so that noise does not raise the forecast step after step
_MOST_SOLUTIONS = 2  # within one call. After that the remaining blocks are replayed
_NOTHING_KEPT = BlockStrategy(keep=frozenset())
_ALL_REPLAYED = Choice().solution
_NO_FIGURES = BlockFigures(calls=1)


class PlannedCall(LiveCall):
    """A call in flight, with its plan and what it has shown so far. `start_with` gives it the plan."""

    planner: KindPlanner
    evidence: Evidence
    shapes: Shapes
    room: Room
    choice: Choice
    has_plan = False
    outlook: Outlook | None = None
    cause: str | None = None  # of memory that the plan did not allow for
    tracer: Tracer | None = None
    trial: Callable[[], Trace] | None = None  # traces it afterwards, in place of a tracer
    follows_blocks = False  # since the model's own outputs may not be found
    counts_all_saves = follows_tail = False  # since the allocator's peak would not show an overrun
    figures = CallFigures()
    strategies: Mapping[str, BlockStrategy] = {}  # those of the choice, unless it has reacted
    wrappers: Mapping[str, Wrapper] = {}
    _levels: tuple[int, ...] = ()  # of a traced call, after each block
    _dropped: Mapping[str, int] = {}  # bytes
    _logits_bytes = 0  # real ones that were not foreseen
    _reactions = _unseen_blocks = _unseen_stop = 0
    _tail_has_head = False  # it began at the last block, and not at the end of the call
    _report: tuple[int, Any] | None = None

    def __init__(self, step: LiveStep, batch: Batch, arguments: tuple[tuple, dict[str, Any]]) -> None:
        super().__init__()
        self.step, self.batch, self.position = step, batch, len(step.calls)
        self.arguments = arguments  # emptied once it has a plan
        self.saved: dict[str, int] = collections.defaultdict(int)  # elements, by block
        self._inputs: dict[str, int] = collections.defaultdict(int)
        self._ran: list[tuple[str, int, int]] = []  # each block's name, and the sequence numbers of its nodes
        self._regions: list[tuple[str, RecordedRegion]] = []
        self._options = CallOptions(on_saved=self._on_saved)

    def start_with(self, planner: KindPlanner, shapes: Shapes, room: Room, choice: Choice) -> None:
        self.planner, self.evidence, self.shapes, self.room = planner, planner.evidence, shapes, room
        self.choice, self.outlook, self.has_plan = choice, choice.outlook, True
        self.arguments = (), {}
        self.strategies, self.wrappers = (
            choice.solution.strategies,
            choice.wrappers or planner.wrappers_for(_ALL_REPLAYED),
        )

    def run_block(self, name: str, module: nn.Module, forward: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        limits = self.choice.limits.get(name)
        if self._tail_has_head:  # more blocks run than were expected
            self._tail_has_head = False
            self.step.end_tail()
            self.tail_bytes = 0
        for value in (*args, *kwargs.values()):
            if issubclass(type(value), Tensor):
                self._inputs[name] += value.numel()
        if limits is None:
            self._note_unplanned(name, args)
        elif self._inputs[name] > limits.input_elements:
            self._react(name)
        wrapper, start = self.wrappers.get(name) or Wrapper(path=name), _compat.next_sequence_number()
        if self.tracer is not None:
            self.figures = self.figures if self._ran else CallFigures(self.account.level)
            result = self.tracer.run_live_block(wrapper, module, forward, args, kwargs)
            self._levels += (self.account.level,)
        elif wrapper.strategy.wrapped:
            result = wrapper.run(module, forward, args, kwargs, self._options)
        elif limits and self._counts_saves(limits):
            result, count = call_counting_saves(name, wrapper.in_tiles(forward), (module, *args), kwargs)
            self._report = count, None
        else:
            result = wrapper.in_tiles(forward)(module, *args, **kwargs)
        self._ran.append((name, start, _compat.next_sequence_number()))
        if self.follows_blocks:
            self.step.follow(self, result)
        if self._report is not None:
            (count, region), self._report = self._report, None
            self.saved[name] += count
            if region is not None:
                self._regions.append((name, region))
            if limits is not None and self.saved[name] > limits.saved_elements:
                self._react(name)
        if self.follows_tail and len(self._ran) == self.choice.block_calls:
            self._tail_has_head = True
            self.step.follow_tail(self)
        return result

    def _counts_saves(self, limits: Limits) -> bool:
        """Of an unwrapped block."""
        is_wanted = limits.is_watched or self.step.meter is not None or (self.counts_all_saves and limits.is_tight)
        return is_wanted and not (_compat.saved_tensor_hooks_active() or _compat.in_transform())

    def _on_saved(self, count: int, region: RecordedRegion | None) -> None:
        self._report = count, region

    def _note_unplanned(self, name: str, args: tuple) -> None:
        """As under layer drop. It is replayed, so it holds its input."""
        if self.choice.limits and not self.choice.is_traced and name not in self.evidence.unplanned:
            self.evidence.unplanned.add(name)
            self.evidence.correct(self.shapes, sum(t.numel() * t.itemsize for t in args[:1] if isinstance(t, Tensor)))
            self._be_surprised(f"'{name}' ran, which it had not in a traced step", is_in_doubt=False)

    def _react(self, name: str) -> None:
        """The blocks still to run are taken to grow as this one has. They keep less, and earlier ones drop results."""
        assert self.outlook is not None
        evidence = self.evidence
        growth = self.outlook.forecast.bound.blocks()[name].growth(self._inputs[name], self.saved[name])
        cause = f"'{name}' took or saved more than it had in steps of this size"
        self._be_surprised(cause, is_in_doubt=growth > _WORTH_A_TRACE * evidence.growth)
        if growth <= evidence.growth and self._reactions:
            return
        self._reactions += 1
        evidence.note_growth(_HEADROOM * growth)
        table, done = evidence.table(self.shapes), {name for name, *_ in self._ran}
        rest = replace(table, rows={name: rows for name, rows in table.rows.items() if name not in done})
        if (
            self.tracer
            or self._reactions > _MOST_SOLUTIONS
            or self.room.held_bytes is not None
            or evidence.retains_graph
        ):
            rest = rest.only(lambda _, strategy: strategy == REPLAYED)
        room = self.room.peak_bytes - evidence.outlook(self.shapes).added_bytes - sum(self._held().values())
        room += self.drop_kept(max(rest.floor_bytes(), table.predict({}).peak_bytes) - room)
        solution = rest.solve(room, self.planner.objective, rough=True) or rest.lowest()
        self.strategies = {name: self.strategies.get(name, REPLAYED) for name in done} | solution.strategies
        self.wrappers = self.planner.wrappers_for(solution)

    def _be_surprised(self, cause: str, *, is_in_doubt: bool) -> None:
        """Something is not as planned, so the rest of the step is measured."""
        self.cause = self.cause or cause
        self.evidence.is_in_doubt |= is_in_doubt
        self.step.measure()

    def before_backward(self, outside_elements: float, retains_graph: bool) -> bool:
        """Whether it will take more than was foreseen."""
        evidence, is_first = self.evidence, not self.is_reached
        if retains_graph and not evidence.retains_graph:
            evidence.note_retained_graph()
            if self.outlook is not None:
                self._be_surprised("backward retained the graph, as earlier ones had not", is_in_doubt=True)
                return True
        if is_first and self.step.meter is not None:
            self.figures = self.figures._replace(outside_elements=outside_elements)
        if not is_first or self.outlook is None or outside_elements <= self.choice.outside_limit:
            return False
        evidence.note_larger_loss(self.shapes, outside_elements, is_measured=self.is_whole)
        self._be_surprised("the loss, outside the model, took more memory than in earlier steps", is_in_doubt=True)
        return True

    def tail_peak_above(self, limit_bytes: float) -> int:
        """Its peak in its tail, if that was above the limit, and otherwise 0. What it held before is estimated."""
        nbytes, self.tail_bytes = self.tail_bytes, 0
        if not nbytes or self.outlook is None or self.load().resting_bytes + nbytes <= limit_bytes:
            return 0
        expected = self.outlook.forecast.guess
        if self._tail_has_head:
            level = expected.call().start_bytes + sum(own.added_bytes for own in expected.blocks().values())
        else:
            level = expected.call().end_bytes
        held = self._held() if self._ran else self.choice.solution.held_bytes
        if (peak := int(level + sum(held.values()) + nbytes)) <= limit_bytes:
            return 0
        self.cause = self.cause or "more was computed after its last block than in earlier steps, such as a metric"
        self.evidence.is_in_doubt = True
        return peak

    def before_computing_logits(self, nbytes: int) -> bool:
        """Whether they are more than was foreseen. The meter cannot start here, inside an operator."""
        self.figures = self.figures._replace(logits_bytes=(total := self.figures.logits_bytes + nbytes))
        if self.outlook is None or not self.evidence.note_logits(self.shapes, total):
            return False
        self.cause = self.cause or "the step read all the logits of a chunked head, as earlier steps had not"
        self._logits_bytes += nbytes
        return True

    def before_chunks(self, token_bytes: float) -> bool:
        """Whether they take more than was foreseen."""
        if not self.evidence.note_chunks(token_bytes) or self.outlook is None or self.choice.is_traced:
            return False
        self.cause = self.cause or "it computed more from the logits of a chunked head than earlier steps had"
        self.evidence.is_in_doubt = True
        return True

    def drop_kept(self, nbytes: float) -> int:
        """Free this much if it can, from the blocks whose results are cheapest to compute again. Returns how much."""
        if nbytes <= 0 or not self._regions:
            return 0
        table, objective, freed = self.evidence.table(self.shapes), self.planner.objective, 0

        def cost_per_byte(item: tuple[str, RecordedRegion]) -> float:
            own = table.rows.get(item[0], {})
            if (now := own.get(self.strategies.get(item[0], REPLAYED))) is None or REPLAYED not in own:
                return 0
            added = objective.of_step(table.times, own[REPLAYED].cost) - objective.of_step(table.times, now.cost)
            return added / max(now.held_bytes, 1)

        self._regions.sort(key=cost_per_byte, reverse=True)
        while self._regions and freed < nbytes:
            name, region = self._regions.pop()
            if dropped := region.drop_kept():
                self.strategies = {**self.strategies, name: _NOTHING_KEPT}
                self._dropped = {**self._dropped, name: self._dropped.get(name, 0) + dropped}
                freed += dropped
        if self.unseen and self._unseen_stop:
            self.unseen = self._spans()
            self.step.update_unseen(self)
        return freed

    def _held(self) -> dict[str, int]:
        """By each block that has run, as far as is known."""
        assert self.outlook is not None
        expected, planned = self.outlook.forecast.bound.blocks(), self.choice.solution
        held = {}
        for name, count in collections.Counter(name for name, *_ in self._ran).items():
            own, strategy = expected.get(name, _NO_FIGURES), self.strategies.get(name, REPLAYED)
            share = own.growth(self._inputs[name], self.saved[name]) if name in expected else count
            nbytes = planned.held_bytes.get(name, 0) * share
            if strategy != planned.strategies.get(name, REPLAYED) and name not in self._dropped:
                nbytes = getattr(self.evidence.table(self.shapes).rows.get(name, {}).get(strategy), "held_bytes", 0)
            held[name] = max(int(nbytes) - self._dropped.get(name, 0), 0)
        return held

    def estimate_unseen(self) -> None:
        self._unseen_blocks, self._unseen_stop = len(self._ran), _compat.next_sequence_number()
        if self.outlook is not None:
            self.unseen = self._spans()

    def _spans(self) -> list[UnseenSpan]:
        """Of what it had run when the meter started."""
        assert self.outlook is not None
        mix = self.outlook.forecast.guess
        figures, expected, held = mix.call(), mix.blocks(), self._held()
        counts = collections.Counter(name for name, *_ in self._ran)
        spans, level = [UnseenSpan(self.start, self.start + 1, int(figures.start_bytes), False)], figures.start_bytes
        for name, first, last in self._ran[: self._unseen_blocks]:
            own = expected.get(name, _NO_FIGURES)
            spans.append(UnseenSpan(first, last, int(own.added_bytes / own.calls + held[name] / counts[name]), True))
        if self.stop <= self._unseen_stop:
            level += sum(own.added_bytes for own in expected.values())
            rest = max(int(figures.end_bytes - level) - sum(self.outputs.values()), 0) + self._logits_bytes
            if self._ran:
                spans.append(UnseenSpan(self._ran[-1][2], self.stop, rest, False))
            else:  # it was compiled
                spans.append(
                    UnseenSpan(self.start, self.stop, rest + sum(self.choice.solution.held_bytes.values()), True)
                )
        return spans

    def load(self) -> Load:
        """As predicted, or as measured so far where there is no prediction."""
        if self.outlook is None:
            return Load(self.account.level, max(max(self.account.peaks, default=0) - self.account.level, 0))
        resting, rise = self.outlook.load(self.choice.solution)
        if self._reactions or self._dropped:
            resting = self.outlook.floor.resting_bytes + sum(self._held().values())
        return Load(resting + self._logits_bytes, rise)

    def note_rest(self) -> None:
        """Another call or a backward begins."""
        self.figures = self.figures._replace(resting_bytes=max(self.figures.resting_bytes, self.account.level))

    def take_trace(self) -> tuple[Trace, dict[str, BlockFigures], CallFigures]:
        """Of a traced call whose backward has run."""
        if self.tracer is None:
            assert self.trial is not None
            return self.trial(), {}, self.figures
        if self.tracer.retains_graph:
            self.evidence.note_retained_graph()
        trace = self.tracer.finish()
        return trace, *figures_of(trace, self._levels, self._inputs, self.figures)

    def release(self) -> None:
        """Its graph may outlive it, and holds on to it."""
        if self.tracer is not None:
            self.tracer.is_open = False
        self.tracer = self.trial = None
        self._regions.clear()
        self._options, self.arguments = NO_OPTIONS, ((), {})
