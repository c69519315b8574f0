"""Steers the steps of one model under `autofit`: gives each call its plan, and learns from each that ends."""

import dataclasses
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from torch import nn

from ckptwrap import _compat, chunked
from ckptwrap._pickling import pickled_as
from ckptwrap.measure.live.describing import Batch, ModelIndex, describe_call, describe_input, tensors_in
from ckptwrap.measure.live.step import LiveStep, UnseenSpan
from ckptwrap.measure.sandbox import is_distributed
from ckptwrap.measure.tracing.tracer import Tracer
from ckptwrap.planning.auto.call import PlannedCall
from ckptwrap.planning.auto.evidence import Outlook, remember
from ckptwrap.planning.auto.kinds import Choice, KindPlanner
from ckptwrap.planning.auto.record import Record
from ckptwrap.planning.auto.sampling import Sampling
from ckptwrap.planning.auto.trial import trial_of
from ckptwrap.planning.budget import Limit
from ckptwrap.planning.model.sharing import Room, Sharing
from ckptwrap.snapshot import memory
from ckptwrap.wrapper import Wrapper

_MARGIN = 0.02  # of the budget. Unlike `fit`, this cannot measure a plan before a real step depends on it.
_MOST_KINDS = 32
_MOST_FLOOR_PEAKS = 256
_BACK_OFF = 0.8
_ROOM_STEPS = 256  # a shared budget is rounded down to one of these, so that solutions can be used again
_ALL = float("inf")
_FIRST = "it was the first of its kind, so it ran with every block replayed"


@pickled_as("autofit options")
@dataclass(frozen=True)
class AutofitOptions:
    """The arguments of `autofit` that a pickled model keeps."""

    limit: Limit
    minimize: str
    tier: str | None


@dataclass
class _StepNotes:
    """What is known of the step that is under way."""

    batch: Batch  # of its first call
    most_calls: int = 0  # in flight, of those that have had a backward
    predicted_bytes: int = 0
    floor_bytes: int = 0
    unmetered_bytes: int = 0  # a peak that the meter has not seen
    cause: str | None = None
    is_over: bool = False  # no plan fits it
    has_trace: bool = False
    is_next_due: bool = False


class Controller:
    """What one process has learnt of one model's steps. `model` returns that, or None if it is not known."""

    _notes: _StepNotes

    def __init__(self, options: AutofitOptions, optimizer: Any, model: Callable[[], nn.Module | None]) -> None:
        self._options, self._optimizer, self._model = options, optimizer, model
        self.record = Record(options.limit.nbytes)
        self._step: LiveStep | None = None
        self._planners: dict[Hashable, KindPlanner] = {}
        self._sharing, self._sampling = Sharing(), Sampling()
        self._gradient_bytes: dict[Hashable, int] = {}  # by the kind of call, which is known once it is here
        self._start_per_input_byte: dict[Hashable, float] = {}  # what is held on reaching the first block
        self._floor_peaks: dict[tuple[Batch, int], int] = {}  # of steps that no plan fits, by their number of calls
        self._has_budget = self._is_retry = self._hides_outputs = False
        self._ceiling_bytes, self._share = _ALL, 1.0  # of the budget, after running out of memory
        self._report = chunked.Report(before_computing=self._before_computing, after_reading=self._after_reading)
        self._reports: list[chunked.Report] = []

    @property
    def _target_bytes(self) -> int:
        return int(min((self.record.budget_bytes or 0) * self._share, self._ceiling_bytes) * (1 - _MARGIN))

    def begin(self, name: str, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> PlannedCall | None:
        """For a call of the model's part `name`. None if another thread's is running."""
        if self._step is not None and self._step.running is not None:
            return None
        self.settle()
        index, batch = ModelIndex.of(module), describe_call(args, kwargs)
        batch = Batch((name, index.state(), batch.kind), batch.shapes)
        if not self._has_budget:
            limit, model = self._options.limit, self._model() or module
            self.record.budget_bytes = limit.in_bytes(model, index.device, self._optimizer, assume_adam=True)
            self._has_budget = True
        if (step := self._step) is None:
            step = self._step = LiveStep(index, self)
            self._notes, self._reports = _StepNotes(batch), chunked.open_reports()
            self._reports.append(self._report)
        if is_new := batch.kind not in self._gradient_bytes:
            nbytes = sum(memory.local_bytes(weight) for weight in module.parameters() if weight.requires_grad)
            remember(self._gradient_bytes, batch.kind, 0 if index.is_sharded else nbytes, _MOST_KINDS)
        if self._sampling.wants(batch, is_new=is_new, is_first=not step.calls):
            step.measure()
        for earlier in step.calls:
            earlier.note_rest()
        call = PlannedCall(step, batch, (args, kwargs))
        call.follows_blocks = self._hides_outputs or step.meter is not None
        step.begin(call)
        return call

    def wrappers_of_last(self, name: str, args: tuple, kwargs: dict[str, Any]) -> dict[str, Wrapper]:
        """Those of the latest call in flight that had such arguments."""
        wanted, calls = (name, describe_call(args, kwargs).shapes), [] if self._step is None else self._step.calls
        return next((call.wrappers for call in calls[::-1] if (call.batch.kind[0], call.batch.shapes) == wanted), {})

    def choose(
        self, call: PlannedCall, module: nn.Module, inputs: tuple[tuple, dict] | None, is_compiled: bool
    ) -> None:
        """`inputs` are the arguments of the first block, unless that is inside a compiled graph."""
        step, first = call.step, Batch(None, ()) if inputs is None else describe_input(*inputs)
        if (planner := self._planners.get(key := (call.batch.kind, first.kind, is_compiled))) is None:
            planner = KindPlanner(self._options.minimize, self._options.tier, step.device, is_compiled)
        remember(self._planners, key, planner, _MOST_KINDS)
        shapes, room = call.batch.shapes + first.shapes or ((1,),), Room(self._target_bytes)
        is_inference = self._sampling.is_inference(call.batch.kind)
        if not planner.evidence.batches:
            choice = Choice(is_traced=planner.may_trace and not is_inference)
            call.cause = _FIRST if planner.can_be_traced else None
        else:
            room = self._room_for(call, planner.evidence.outlook(rounded := planner.evidence.rounded(shapes)))
            choice = planner.choose(rounded, room, is_whole=call.is_whole)
            if (self._is_retry and not choice.is_over) or (choice.is_traced and is_inference):
                choice = planner.all_replayed(rounded, is_traced=False)
            shapes = shapes if choice.is_traced else rounded
        is_unknown = call.cause or choice.is_traced or self._is_newly_over(call, choice)
        if call.is_whole or (is_unknown and not is_inference):
            self._measure_from_first_block(call, inputs)
        if choice.outlook is None:
            self._drop_kept(step.calls[:-1], _ALL)
        call.start_with(planner, shapes, room, choice)
        if choice.is_traced:
            planner.is_being_traced = True
            if is_compiled and not is_distributed():
                call.trial = trial_of(module, *call.arguments)
            else:
                call.tracer = Tracer(module, call.account, step.device)
        del call.arguments
        self._notes.is_over |= choice.is_over and not any(map(_keeps_anything, step.calls[:-1]))
        self._notes.is_next_due |= choice.is_worth_measuring and not call.is_whole
        if call.position:
            self._note_prediction(step.calls)
        elif choice.outlook is not None:
            self._notes.predicted_bytes, self._notes.floor_bytes = choice.solution.peak_bytes, sum(choice.outlook.floor)

    def _is_newly_over(self, call: PlannedCall, choice: Choice) -> bool:
        calls = max(call.position + 1, self._sharing.expected_calls)
        return choice.is_over and (self._notes.batch, calls) not in self._floor_peaks

    def _measure_from_first_block(self, call: PlannedCall, inputs: tuple[tuple, dict] | None) -> None:
        """What came before that is taken to be in proportion to its inputs, as in a call that was measured whole."""
        tensors = [] if inputs is None else memory.tensor_arguments(*inputs)
        nbytes = sum(tensor.numel() * tensor.itemsize for tensor in tensors)
        if call.is_whole:
            remember(self._start_per_input_byte, call.batch.kind, call.account.level / max(nbytes, 1), _MOST_KINDS)
            return
        call.step.measure()
        start = int(self._start_per_input_byte.get(call.batch.kind, 1) * nbytes)
        call.unseen, call.is_whole = [UnseenSpan(call.start, call.start + 1, start, False)], inputs is None
        call.step.update_unseen(call)

    def _room_for(self, call: PlannedCall, outlook: Outlook) -> Room:
        earlier, target, sharing = call.step.calls[:-1], self._target_bytes, self._sharing
        if not (earlier or sharing.most_earlier_calls):
            return Room(target)
        gradients = self._gradient_bytes.get(call.batch.kind, 0)
        excess = sharing.peak([*(each.load() for each in earlier), outlook.floor], gradients) - target
        if len(earlier) > sharing.most_earlier_calls or (excess > 0 and any(map(_keeps_anything, earlier))):
            call.cause = f"{len(earlier) + 1} calls were in flight before backward, and the earlier ones kept too much"
            self._drop_kept(earlier, excess)
        room = sharing.room(target, [each.load() for each in earlier], outlook.floor, gradients)
        cut = room.held_bytes % max(target // _ROOM_STEPS, 1) if room.held_bytes and room.held_bytes > 0 else 0
        return Room(room.peak_bytes - cut, (room.held_bytes or 0) - cut)

    @staticmethod
    def _drop_kept(calls: list[PlannedCall], nbytes: float) -> None:
        for call in calls:
            nbytes -= call.drop_kept(nbytes)

    def _note_prediction(self, calls: list[PlannedCall]) -> None:
        if floors := [call.outlook.floor for call in calls if call.outlook is not None]:
            notes, gradients = self._notes, self._gradient_bytes.get(calls[0].batch.kind, 0)
            predicted = self._sharing.peak([call.load() for call in calls], gradients)
            notes.predicted_bytes = max(notes.predicted_bytes, predicted)
            notes.floor_bytes = max(notes.floor_bytes, self._sharing.peak(floors, gradients))

    def end(self, call: PlannedCall, result: Any, error: BaseException | None) -> None:
        if error is None:
            call.step.end(call, result)
            if call.step.meter is not None:
                call.figures = call.figures._replace(end_bytes=call.account.level)
                is_found = any(tensor.requires_grad for tensor in tensors_in([result]))
                self._hides_outputs |= not is_found and call.token() is not None
        else:
            call.step.fail(error)
        if error is not None or call.token() is None:
            self.settle()

    def before_backward(self, calls: list[PlannedCall], outside: list[Any], retains_graph: bool) -> None:
        step, sizes = self._step, [*map(_compat.output_elements, outside)]
        assert step is not None
        was_measured = step.meter is not None
        more = [call.before_backward(sum(sizes) / len(calls), retains_graph) for call in calls if call.has_plan]
        if any(call.cause for call in calls) and not self._sampling.is_inference(calls[0].batch.kind):
            step.measure()
        if step.meter is not None and not was_measured:
            step.meter.notice(
                [tensor for node in outside for tensor in _compat.saved_by(node) if not memory.is_weight(tensor)]
            )
            # The loss's forward had at least the operands and the result of its largest operator beside those.
            self._notes.unmetered_bytes = max(
                self._notes.unmetered_bytes, step.meter.level + 2 * 4 * max(sizes, default=0) * any(more)
            )
        for call in step.calls:
            if step.meter is not None and not call.is_reached:
                call.note_rest()
                if call.tracer is not None:
                    call.tracer.begin_backward()
        if any(more):
            self._drop_kept(step.calls, _ALL)

    def _before_computing(self, nbytes: int) -> None:
        calls = [] if self._step is None else [call for call in self._step.calls if call.has_plan]
        if calls and calls[-1].before_computing_logits(nbytes):
            self._drop_kept(calls, _ALL)

    def _after_reading(self, nbytes: int) -> None:
        if (step := self._step) is not None and step.meter is None and any(call.cause for call in step.calls):
            level = sum(call.load().resting_bytes for call in step.calls)
            self._notes.unmetered_bytes = max(self._notes.unmetered_bytes, level + nbytes)

    def after_backward(self, calls: list[PlannedCall]) -> None:
        if calls and self._step is not None and len(self._step.calls) > 1:
            self._sharing.shares_backward = len(calls) > 1
        self.settle()

    def settle(self) -> None:
        """Learn from the calls that have ended, and end the step if none is left."""
        if (step := self._step) is None or step.running is not None:
            return
        finished, notes = step.take_finished(), self._notes
        if not step.calls:
            self._step, allocator_bytes = None, step.close()
            self._reports.remove(self._report)
            self._report.materialised.clear()
        try:
            if not step.has_failed:
                self._learn(step, [call for call in finished if call.is_reached and call.has_plan])
        finally:
            for call in finished:
                notes.cause = notes.cause or call.cause
                is_traced = call.has_plan and call.choice.is_traced
                if is_traced:
                    call.planner.is_being_traced = False
                if call.is_reached or (is_traced and not step.has_failed):
                    self._sampling.note_backward(call.batch.kind, call.is_reached)
                call.release()
        if not step.calls:
            self._end_step(step, notes, allocator_bytes)

    def _learn(self, step: LiveStep, calls: list[PlannedCall]) -> None:
        notes = self._notes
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
                self._learn_peak(call, is_alone=notes.most_calls == 1 and not step.calls)
            assert call.outlook is not None
            self._sharing.note(call.position, call.outlook.floor)
            self.record.note_plan(call.choice.solution, call.outlook)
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
            self._notes.unmetered_bytes = max(self._notes.unmetered_bytes, *trace.peaks)
        elif call.planner.is_compiled and any(op.kind == "random" for each in trace.calls for op in each.operators):
            self.record.warn_of_eager_draws()
        call.evidence.add_trace(call.shapes, trace, blocks, figures, not call.is_whole)
        self._notes.has_trace = True
        self._sampling.note_trace()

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
            self._notes.is_next_due = True
        elif (is_alone or (is_compiled and not call.position)) and not (is_compiled and call.tracer):
            peak = peak if call.is_whole else max(peak, self._notes.unmetered_bytes)
            # Only a compiler's step is lower than its trace.
            evidence.correct(
                call.shapes, peak - call.choice.solution.peak_bytes, may_lower=is_compiled and call.is_whole
            )
            if call.trial is not None:
                self._predict_again(call)

    def _learn_budget(self, calls: list[PlannedCall]) -> None:
        """After a trace, of calls that were in flight together. The first has an outlook."""
        first, gradients = calls[0], self._gradient_bytes.get(calls[0].batch.kind, 0)
        outlooks: list[Any] = [call.outlook or first.outlook for call in calls]
        self._note_prediction(calls)
        if (share := self._options.limit.share) is not None:
            unwrapped = self._sharing.peak([outlook.unwrapped for outlook in outlooks], gradients)
            self.record.budget_bytes = max(self.record.budget_bytes or 0, int(share * unwrapped))
        saved = sum(outlooks[0].floor) - first.evidence.table(first.shapes).floor_bytes() - outlooks[0].added_bytes
        lowest = self._sharing.peak([outlook.floor for outlook in outlooks], gradients) - len(calls) * saved
        self._notes.is_over |= lowest > (self.record.budget_bytes or 0)

    def _end_step(self, step: LiveStep, notes: _StepNotes, allocator_bytes: int) -> None:
        if step.is_out_of_memory:
            self._back_off(notes)
        if step.has_failed or not step.has_backward:
            return
        budget, self._is_retry = self.record.budget_bytes or 0, False
        measured = None if step.meter is None else max(step.meter.finish(), notes.unmetered_bytes)
        self._sharing.expected_calls = max(notes.most_calls, 1)
        if measured and step.is_whole and notes.most_calls > 1 and notes.predicted_bytes:
            self._sharing.shortfall *= max(step.meter.finish() / notes.predicted_bytes, 1)  # type: ignore[union-attr]
        if allocator_bytes > max(budget, measured or 0) and budget:
            if not (notes.is_over or notes.cause):
                self._ceiling_bytes = min(self._ceiling_bytes, notes.predicted_bytes * budget / allocator_bytes)
            measured = allocator_bytes
        is_over = (measured or 0) > budget and not notes.is_over
        known = self._floor_peaks.get(key := (notes.batch, notes.most_calls)) if notes.is_over else None
        if notes.is_over and measured:
            remember(self._floor_peaks, key, measured, _MOST_FLOOR_PEAKS)
        is_next_due = notes.is_next_due or notes.has_trace or notes.cause is not None or is_over
        self._sampling.note_step(notes.batch, is_whole=step.is_whole, is_next_due=is_next_due)
        cause = notes.cause or "it held more than its plan was predicted to"
        self.record.note_step(measured, known, None if notes.is_over else cause)

    def _back_off(self, notes: _StepNotes) -> None:
        if notes.predicted_bytes > notes.floor_bytes:
            halfway = (notes.predicted_bytes + notes.floor_bytes) / 2
            self._ceiling_bytes = min(self._ceiling_bytes, halfway, _BACK_OFF * notes.predicted_bytes)
        elif not self._is_retry:  # it kept nothing, so the batch may be what is too large
            self._share *= _BACK_OFF
        self._is_retry = True
        self.record.note_back_off(self._target_bytes)


def _keeps_anything(call: PlannedCall) -> bool:
    return call.has_plan and any(call.choice.solution.held_bytes.values())
