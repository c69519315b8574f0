"""One call of a model under `autofit`: runs its blocks by the plan, and reacts if they pass the forecast."""

import collections
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ckptwrap import _compat
from ckptwrap.block_strategy import REPLAYED, BlockStrategy
from ckptwrap.engine.calls.region import RecordedRegion
from ckptwrap.engine.counting import call_counting_saves
from ckptwrap.engine.options import CallOptions
from ckptwrap.measure.live.describing import Batch
from ckptwrap.measure.live.step import LiveCall, LiveStep, Span
from ckptwrap.measure.trace import Trace
from ckptwrap.measure.tracing.tracer import Tracer
from ckptwrap.planning.auto.kinds import Choice, KindPlanner, Outlook
from ckptwrap.planning.model import footprint
from ckptwrap.planning.model.forecast import BlockFigures, CallFigures, volume
from ckptwrap.planning.model.growth import Shapes
from ckptwrap.planning.model.sharing import Load, Room
from ckptwrap.wrapper import Wrapper

_WORTH_A_TRACE = 1.15  # growth beyond the last that was allowed for
_HEADROOM = 1.02  # so that noise does not raise the forecast step after step
_NOTHING_KEPT = BlockStrategy(keep=frozenset())


class PlannedCall(LiveCall):
    """A call in flight, with its plan and what it has shown so far. `start_with` gives it the plan."""

    planner: KindPlanner
    shapes: Shapes
    room: Room

    def __init__(self, step: LiveStep, batch: Batch, arguments: tuple[tuple, dict[str, Any]]) -> None:
        super().__init__()
        self.step, self.batch, self.position = step, batch, len(step.calls)
        self.arguments = arguments  # until it has a plan
        self.choice: Choice | None = None
        self.strategies: dict[str, BlockStrategy] = {}  # those of the choice, unless it has reacted
        self.wrappers: dict[str, Wrapper] = {}
        self.cause: str | None = None  # of memory that the plan did not allow for
        self.tracer: Tracer | None = None
        self.trial: Callable[[], Trace] | None = None  # traces it afterwards, in place of a tracer
        self.follows_blocks = False  # since the model's own outputs may not be found
        self.figures = CallFigures()
        self.input_bytes = 0  # of the first block
        self._ran: list[tuple[str, int, int]] = []  # each block's name, and the sequence numbers of its nodes
        self._inputs: dict[str, int] = collections.defaultdict(int)
        self._saved: dict[str, int] = collections.defaultdict(int)
        self._levels: list[int] = []  # of a traced call, after each block
        self._regions: list[tuple[str, RecordedRegion]] = []
        self._dropped: dict[str, int] = collections.defaultdict(int)
        self._extra_bytes = 0  # real logits that were not foreseen
        self._reactions = 0
        self._report: tuple[int, Any] | None = None
        self._options = CallOptions(on_saved=self._on_saved)

    def start_with(self, planner: KindPlanner, shapes: Shapes, room: Room, choice: Choice) -> None:
        self.planner, self.shapes, self.room, self.choice = planner, shapes, room, choice
        self.strategies, self.wrappers = choice.solution.strategies, choice.wrappers

    @property
    def outlook(self) -> Outlook | None:
        return self.choice and self.choice.outlook

    def run_block(self, name: str, module: nn.Module, forward: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        assert self.choice is not None
        limits = self.choice.limits.get(name)
        self._inputs[name] += sum([value.numel() for value in (*args, *kwargs.values()) if isinstance(value, Tensor)])
        if limits is None:
            self._note_unplanned(name, args)
        elif self._inputs[name] > limits.input_elements:
            self._react(name)
        wrapper, start = self.wrappers.get(name) or Wrapper(path=name), _compat.next_sequence_number()
        if self.tracer is not None:
            self.figures = self.figures if self._ran else CallFigures(self.account.level)
            result = self.tracer.run_live_block(wrapper, module, forward, args, kwargs)
            self._levels.append(self.account.level)
        elif wrapper.strategy.wrapped:
            result = wrapper.run(module, forward, args, kwargs, self._options)
        elif limits and (limits.is_watched or self._reactions) and not _compat.saved_tensor_hooks_active():
            result, count = call_counting_saves(name, forward, (module, *args), kwargs)
            self._report = count, None
        else:
            result = forward(module, *args, **kwargs)
        self._ran.append((name, start, _compat.next_sequence_number()))
        if self.follows_blocks:
            self.step.follow(self, result)
        if self._report is not None:
            (count, region), self._report = self._report, None
            self._saved[name] += count
            if region is not None:
                self._regions.append((name, region))
            if limits is not None and self._saved[name] > limits.saved_elements:
                self._react(name)
        return result

    def _on_saved(self, count: int, region: RecordedRegion | None) -> None:
        self._report = count, region

    def _note_unplanned(self, name: str, args: tuple) -> None:
        """As under layer drop. It is replayed, so it holds its input."""
        choice, planner = self.choice, self.planner
        if choice is not None and choice.limits and not choice.is_traced and name not in planner.unplanned:
            planner.unplanned.add(name)
            nbytes = sum(arg.numel() * arg.itemsize for arg in args[:1] if isinstance(arg, Tensor))
            planner.correct(self.shapes, nbytes, 0)
            self.be_surprised(f"'{name}' ran, which it had not in a traced step", is_in_doubt=False)

    def _growth_of(self, name: str, expected: BlockFigures) -> float:
        saved = (self._saved[name] - expected.weight_elements) / max(
            expected.saved_elements - expected.weight_elements, 1
        )
        return max(saved, self._inputs[name] / max(expected.input_elements, 1), 1.0)

    def _react(self, name: str) -> None:
        """The blocks still to run are taken to grow as this one has. They keep less, and earlier ones drop results."""
        assert self.outlook is not None
        planner, growth = self.planner, self._growth_of(name, self.outlook.forecast.bound.blocks()[name])
        cause = f"'{name}' took or saved {growth:.2f} times what it had in steps of this size"
        self.be_surprised(cause, is_in_doubt=growth > _WORTH_A_TRACE * planner.growth)
        if growth <= planner.growth and self._reactions:
            return
        planner.growth, self._reactions = max(planner.growth, _HEADROOM * growth), self._reactions + 1
        planner.reconsider()
        table, done = planner.table(self.shapes), {name for name, *_ in self._ran}
        rest = replace(table, rows={name: rows for name, rows in table.rows.items() if name not in done})
        if self.tracer is not None or self._reactions > 2:
            rest = rest.only(lambda _, strategy: strategy == REPLAYED)
        room = self.room.peak_bytes - planner.outlook(self.shapes).added_bytes - sum(self._held().values())
        room += self.drop_kept(rest.floor_bytes() - room)
        solution = (self.room.held_bytes is None and rest.solve(room, planner.objective, rough=True)) or rest.lowest()
        self.strategies = {name: self.strategies.get(name, REPLAYED) for name in done} | solution.strategies
        self.wrappers = planner.wrappers_for(solution)

    def be_surprised(self, cause: str, *, is_in_doubt: bool = True) -> None:
        """Something is not as planned, so the rest of the step is measured."""
        self.cause = self.cause or cause
        self.planner.is_in_doubt |= is_in_doubt
        measure_from_here(self.step)

    def before_backward(self, outside_elements: float) -> bool:
        """Whether the loss is larger than foreseen."""
        assert self.choice is not None
        if self.is_reached:
            return False
        self.figures = self.figures._replace(outside_elements=outside_elements)
        if outside_elements <= self.choice.outside_limit:
            return False
        self.planner.outside_elements = outside_elements / volume(self.shapes)
        self.planner.reconsider()
        self.be_surprised("the loss, outside the model, took more memory than in earlier steps")
        return True

    def before_computing_logits(self, nbytes: int) -> bool:
        """Whether they are more than foreseen."""
        self.figures = self.figures._replace(logits_bytes=(total := self.figures.logits_bytes + nbytes))
        if self.outlook is None:
            return False
        size = volume(self.shapes)
        if total <= _HEADROOM * max(self.outlook.forecast.bound.call().logits_bytes, self.planner.logits_bytes * size):
            return False
        self.planner.logits_bytes, self.planner.is_in_doubt = total / size, True
        self.cause = self.cause or "the step read all the logits of a chunked head, as earlier steps had not"
        self._extra_bytes += nbytes
        return True

    def drop_kept(self, nbytes: float) -> int:
        """Free this much if it can, from the blocks whose results are cheapest to compute again. Returns how much."""
        if nbytes <= 0 or not self._regions:
            return 0
        rows, objective, freed = self.planner.table(self.shapes).rows, self.planner.objective, 0
        times = self.planner.outlook(self.shapes).times

        def cost_per_byte(item: tuple[str, RecordedRegion]) -> float:
            own = rows.get(item[0], {})
            if (now := own.get(self.strategies[item[0]])) is None or REPLAYED not in own:
                return 0
            added = objective.of_step(times, own[REPLAYED].cost) - objective.of_step(times, now.cost)
            return added / max(now.held_bytes, 1)

        self._regions.sort(key=cost_per_byte, reverse=True)
        while self._regions and freed < nbytes:
            name, region = self._regions.pop()
            if dropped := region.drop_kept():
                self.strategies = self.strategies | {name: _NOTHING_KEPT}
                self._dropped[name] += dropped
                freed += dropped
        if self.unseen:
            self.unseen = self.spans(self._unseen_blocks, self._unseen_stop)
            self.step.update_unseen(self)
        return freed

    def _held(self) -> dict[str, int]:
        """By each block that has run, as far as is known."""
        assert self.choice is not None and self.outlook is not None
        expected, planned = self.outlook.forecast.bound.blocks(), self.choice.solution
        held, counts = {}, collections.Counter(name for name, *_ in self._ran)
        rows = self.planner.table(self.shapes).rows if self._reactions else {}
        for name, count in counts.items():
            own = expected.get(name, BlockFigures(1))
            nbytes = planned.held_bytes.get(name, 0) * max(self._growth_of(name, own), min(count / own.calls, 1))
            if name in rows and not self._dropped[name] and self.strategies[name] != planned.strategies[name]:
                nbytes = max(getattr(rows[name].get(self.strategies[name]), "held_bytes", 0), 0)
            held[name] = max(int(nbytes) - self._dropped[name], 0)
        return held

    def note_unseen(self) -> None:
        """Before the meter starts: estimate what the call holds so far."""
        self._unseen_blocks, self._unseen_stop = len(self._ran), _compat.next_sequence_number()
        self.unseen = self.spans(self._unseen_blocks, self._unseen_stop) if self.outlook else self.unseen

    def spans(self, blocks: int, stop: int) -> list[Span]:
        """For its first `blocks` blocks, and what came after them if it had returned by `stop`."""
        assert self.choice is not None and self.outlook is not None
        mix = self.outlook.forecast.guess
        figures, expected, held = mix.call(), mix.blocks(), self._held()
        counts = collections.Counter(name for name, *_ in self._ran)
        spans, level = [Span(self.start, self.start + 1, int(figures.start_bytes), False)], figures.start_bytes
        for name, first, last in self._ran[:blocks]:
            own = expected.get(name, BlockFigures(1))
            level += (added := own.added_bytes / own.calls)
            spans.append(Span(first, last, int(added + held[name] / counts[name]), True))
        if self.stop <= stop:
            if not self._ran:  # it was compiled
                spans.append(Span(self.start, self.stop, sum(self.choice.solution.held_bytes.values()), True))
            rest = max(int(figures.end_bytes - level) - self.output_bytes, 0) + self._extra_bytes
            spans.append(Span(self._ran[-1][2] if self._ran else self.start, self.stop, rest, bool(not self._ran)))
        return spans

    def load(self) -> Load:
        """As predicted, or as measured so far where there is no prediction."""
        if self.choice is None or self.outlook is None:
            return Load(self.account.level, max(self.account.peaks, default=0) - self.account.level)
        resting, rise = self.outlook.load(self.choice.solution)
        if self._reactions or self._dropped:
            resting = self.outlook.floor.resting_bytes + sum(self._held().values())
        return Load(resting + self._extra_bytes, rise)

    def note_rest(self) -> None:
        """Another call or a backward begins."""
        if self.is_whole or self.tracer is not None:
            self.figures = self.figures._replace(resting_bytes=max(self.figures.resting_bytes, self.account.level))

    def take_trace(self) -> tuple[Trace, dict[str, BlockFigures], CallFigures]:
        """Of a traced call whose backward has run. Its levels are those of the baseline, as if all were replayed."""
        assert self.choice is not None
        if self.tracer is None:
            assert self.trial is not None
            return self.trial(), {}, self.figures
        trace, blocks = self.tracer.finish(), {}
        level, total = self.figures.start_bytes, 0
        for call, after in zip(trace.calls, self._levels):
            total += (held := 0 if call.is_dropped else footprint.unwrapped(call).at(trace.backward_start))
            own = blocks.get(call.block, BlockFigures())
            blocks[call.block] = BlockFigures(
                own.calls + 1,
                self._inputs[call.block],
                own.saved_elements + call.saved_elements,
                own.weight_elements + call.weight_elements,
                own.added_bytes + after - level - held,
            )
            level = after
        end, resting = self.figures.end_bytes - total, self.figures.resting_bytes - total
        return trace, blocks, self.figures._replace(end_bytes=end, resting_bytes=resting)

    def release(self) -> None:
        """Its graph may outlive it, and holds on to it."""
        if self.tracer is not None:
            self.tracer.is_open = False
        self.tracer = self.trial = None
        self._regions.clear()
        for name in ("_options", "step", "arguments"):
            vars(self).pop(name, None)


def measure_from_here(step: LiveStep) -> None:
    if step.meter is None:
        for call in step.calls:
            call.note_unseen()
        step.measure()
