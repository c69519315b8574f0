"""What `autofit` concludes from the calls and steps that end."""

import dataclasses
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from ckptwrap.adaptive.planned_call import PlannedCall
from ckptwrap.adaptive.prediction.sharing import Load, Sharing
from ckptwrap.adaptive.record import Record
from ckptwrap.adaptive.schedule import Sampling
from ckptwrap.adaptive.target import Target
from ckptwrap.measure.live.describing import Batch
from ckptwrap.measure.live.step import LiveStep
from ckptwrap.planning.budget import Limit
from ckptwrap.planning.recent import remember

MORE_CALLS = "{calls} calls were in flight before backward, and the earlier ones kept too much"
_MOST_FLOOR_PEAKS = 256


@dataclass
class StepNotes:
    """What is known of the step that is under way."""

    batch: Batch  # of its first call
    most_calls: int = 0  # in flight, of those that have had a backward
    unanswered: int = 0  # calls that have had none
    floors: dict[int, Load] = dataclasses.field(default_factory=dict)  # by how many calls were in flight before
    predicted_bytes: int = 0
    floor_bytes: int = 0
    unmetered_bytes: int = 0  # a peak that the meter has not seen
    cause: str | None = None
    last: PlannedCall | None = None  # that has had a backward
    is_over: bool = False  # no plan fits it
    has_trace: bool = False
    has_new_plan: bool = False  # for its batch, from now on
    is_next_due: bool = False


class Learner:
    """What holds for all of a model's steps, whatever their calls' kinds."""

    notes: StepNotes

    def __init__(self, limit: Limit, is_exact: bool) -> None:
        self._share = limit.share
        self.record = Record(limit.nbytes, is_exact)
        self.sharing, self.sampling, self.target = Sharing(), Sampling(), Target()
        self.scoring_bytes = 0  # that a teacher's logits held when the step began
        self.gradient_bytes: dict[Hashable, int] = {}  # by the kind of call, which is known once it is here
        self._floor_peaks: dict[tuple[Batch, int], int] = {}  # of steps that no plan fits, by their number of calls

    @property
    def target_bytes(self) -> int:
        return max(self.target.bytes_for(self.record.budget_bytes) - self.scoring_bytes, 0)

    def knows_floor(self, calls_so_far: int) -> bool:
        """Whether a step like this one, which no plan fits, has been measured."""
        return (self.notes.batch, max(calls_so_far, self.sharing.expected_calls)) in self._floor_peaks

    def note_prediction(self, calls: list[PlannedCall]) -> None:
        """Of calls that are in flight together."""
        if len(calls) == 1 and not self.notes.predicted_bytes and (outlook := calls[0].outlook) is not None:
            self.notes.predicted_bytes, self.notes.floor_bytes = calls[0].choice.solution.peak_bytes, sum(outlook.floor)
        elif floors := [call.outlook.floor for call in calls if call.outlook is not None]:
            notes, gradients = self.notes, self.gradient_bytes.get(calls[0].batch.kind, 0)
            predicted = self.sharing.peak([call.load() for call in calls], gradients)
            notes.predicted_bytes = max(notes.predicted_bytes, predicted)
            notes.floor_bytes = max(notes.floor_bytes, self.sharing.peak(floors, gradients))

    def learn(self, step: LiveStep, calls: list[PlannedCall]) -> None:
        """From calls whose backward has ended."""
        notes = self.notes
        for call in calls:
            notes.most_calls = max(notes.most_calls, call.position + 1)
            if call.choice.is_traced:
                self._learn_trace(call)
        calls = [call for call in calls if call.evidence.batches]
        for call in calls:
            evidence = call.evidence
            if call.cause or call.choice.is_traced:
                self._predict_again(call)
            if step.meter is not None and (call.is_whole or evidence.is_in_doubt):
                changes = evidence.changes
                self._learn_peak(call, is_alone=notes.most_calls == 1 and not step.calls)
                notes.has_new_plan |= evidence.changes != changes
            assert call.outlook is not None
            notes.last = call
            if call.position:
                known = notes.floors.get(call.position, (0, 0))
                notes.floors[call.position] = Load(*map(max, call.outlook.floor, known))
            self.record.note_plan(call.planner.with_tiles(call.choice.solution), call.outlook)
        if notes.has_trace and calls:
            self._learn_budget([*calls, *step.calls])

    def _learn_trace(self, call: PlannedCall) -> None:
        try:
            trace, blocks, figures = call.take_trace()
        except Exception as error:
            if call.trial is None:
                raise
            call.planner.can_be_traced = False
            return self.record.warn_of_failed_trial(error)
        if call.trial is not None:
            self.notes.unmetered_bytes = max(self.notes.unmetered_bytes, *trace.peaks)
        elif call.planner.is_compiled and any(op.kind == "random" for each in trace.calls for op in each.operators):
            self.record.warn_of_eager_draws()
        call.evidence.add_trace(call.shapes, trace, blocks, figures, not call.is_whole)
        self.notes.has_trace = True
        self.sampling.note_trace()

    @staticmethod
    def _predict_again(call: PlannedCall) -> None:
        call.outlook = call.evidence.outlook(call.shapes)
        call.choice = dataclasses.replace(call.choice, solution=call.evidence.predict(call.shapes, call.strategies))

    def _learn_peak(self, call: PlannedCall, *, is_alone: bool) -> None:
        evidence, is_compiled, peak = call.evidence, call.planner.is_compiled, call.account.finish()
        if call.choice.is_worth_measuring and call.is_whole and not (call.cause or call.position):
            evidence.add_measurement(call.shapes, call.strategies, peak, call.saved)
        elif evidence.steps_to_await_loss and call.is_whole:
            evidence.note_measured_loss(
                call.shapes, call.figures.outside_elements, peak - call.choice.solution.peak_bytes
            )
            self.notes.is_next_due = True
        elif (is_alone or (is_compiled and not call.position)) and not (is_compiled and call.tracer):
            peak = peak if call.is_whole else max(peak, self.notes.unmetered_bytes)
            # Only a compiler's step is lower than its trace.
            evidence.correct(
                call.shapes, peak - call.choice.solution.peak_bytes, may_lower=is_compiled and call.is_whole
            )
            if call.trial is not None:
                self._predict_again(call)

    def _learn_budget(self, calls: list[PlannedCall]) -> None:
        """After a trace, of calls that were in flight together. The first has an outlook."""
        first, gradients = calls[0], self.gradient_bytes.get(calls[0].batch.kind, 0)
        outlooks: list[Any] = [call.outlook or first.outlook for call in calls]
        self.note_prediction(calls)
        if (share := self._share) is not None:
            unwrapped = self.sharing.peak([outlook.unwrapped for outlook in outlooks], gradients)
            self.record.budget_bytes = max(self.record.budget_bytes or 0, int(share * unwrapped))
        saved = sum(outlooks[0].floor) - first.evidence.table(first.shapes).floor_bytes() - outlooks[0].added_bytes
        lowest = self.sharing.peak([outlook.floor for outlook in outlooks], gradients) - len(calls) * saved
        self.notes.is_over |= lowest > (self.record.budget_bytes or 0) and not first.planner.has_fallback

    def end_step(self, step: LiveStep) -> None:
        notes, budget = self.notes, self.record.budget_bytes or 0
        last, notes.last = notes.last, None
        if step.is_out_of_memory:
            self.target.back_off(notes.predicted_bytes, notes.floor_bytes)
            self.record.note_back_off(self.target_bytes)
        if step.has_failed or not step.has_backward:
            return
        self.target.is_retry, self.sharing.expected_calls = False, max(notes.most_calls - notes.unanswered, 1)
        for position, floor in sorted(notes.floors.items()):
            self.sharing.note(max(position - notes.unanswered, 0), floor)
        measured = None
        if step.meter is not None:
            measured = max(metered := step.meter.finish(), notes.unmetered_bytes)
            if step.is_whole and self.sharing.expected_calls > 1 and notes.predicted_bytes:
                self.sharing.shortfall *= max(metered / notes.predicted_bytes, 1)
        if budget and step.allocator_bytes > max(budget, measured or 0):
            measured = step.allocator_bytes
            if last is not None and not (notes.is_over or notes.cause):
                last.evidence.correct(last.shapes, measured - notes.predicted_bytes)
        known = self._floor_peaks.get(key := (notes.batch, notes.most_calls)) if notes.is_over else None
        if notes.is_over and measured:
            remember(self._floor_peaks, key, measured, _MOST_FLOOR_PEAKS)
        is_unforeseen = notes.cause is not None or ((measured or 0) > budget and not notes.is_over)
        is_next_due = notes.is_next_due or notes.has_trace or is_unforeseen
        self.sampling.note_step(
            notes.batch, is_whole=step.is_whole, is_next_due=is_next_due, is_repeat_due=notes.has_new_plan
        )
        cause = None if notes.is_over else notes.cause or "it held more than its plan was predicted to"
        cause = MORE_CALLS.format(calls=notes.most_calls) if cause == MORE_CALLS else cause
        if not (step.is_whole or notes.cause) and notes.most_calls > 1 and (measured or 0) <= budget:
            measured = None  # mostly an estimate of its earlier calls, and of nothing new
        self.record.note_step(measured, known, cause, None if last is None else id(last.planner))
