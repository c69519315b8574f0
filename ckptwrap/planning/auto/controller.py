"""Steers the steps of one model under `autofit`: gives each call its plan, and learns from each that ends."""

import collections
import dataclasses
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from torch import nn

from ckptwrap import _compat, chunked
from ckptwrap._pickling import pickled_as
from ckptwrap.measure.live.describing import Batch, ModelIndex, describe_call
from ckptwrap.measure.live.step import LiveStep, Span
from ckptwrap.measure.sandbox import is_distributed
from ckptwrap.measure.tracing.tracer import Tracer
from ckptwrap.planning.auto.call import PlannedCall, measure_from_here
from ckptwrap.planning.auto.kinds import Choice, KindPlanner, Outlook, remember
from ckptwrap.planning.auto.record import Record
from ckptwrap.planning.auto.trial import trial_of
from ckptwrap.planning.budget import Limit
from ckptwrap.planning.model.sharing import Room, Sharing
from ckptwrap.snapshot.memory import local_bytes
from ckptwrap.wrapper import Wrapper

_MARGIN = 0.02  # of the budget. Unlike `fit`, this cannot measure a plan before a real step depends on it.
_MOST_KINDS = 32
_MOST_BATCHES = 256
_STEPS_PER_SAMPLE = 256  # a measured step takes a few times the host time of another
_SAMPLES_PER_TRACE = 4  # of batches that have not been measured since
_TRACES_WITHOUT_BACKWARD = 2  # after these, calls of that kind are taken for inference until a backward comes
_BACK_OFF = 0.8
_ROOM_STEPS = 256  # a shared budget is rounded down to one of these, so that solutions can be used again


@pickled_as("autofit options")
@dataclass(frozen=True)
class AutofitOptions:
    """The arguments of `autofit` that a pickled model keeps."""

    limit: Limit
    minimize: str
    tier: str | None


class Controller:
    """What one process has learnt of one model's steps. `model` returns that, or None if it is not known."""

    def __init__(self, options: AutofitOptions, optimizer: Any, model: Callable[[], nn.Module | None]) -> None:
        self._options, self._optimizer, self._model = options, optimizer, model
        self.record = Record(options.limit.nbytes)
        self.step: LiveStep | None = None
        self._planners: dict[Hashable, KindPlanner] = {}
        self._sharing = Sharing()
        self._gradient_bytes: dict[Hashable, int] = {}  # by the kind of call, which is known once it is here
        self._start_per_input_byte: dict[Hashable, float] = {}
        self._unanswered: collections.Counter[Hashable] = collections.Counter()  # traces that no backward followed
        self._hides_outputs = False
        self._measured: dict[Batch, int] = {}  # peaks since the last trace
        self._samples, self._unmeasured_steps, self._is_sample_due = 0, 0, False
        self._has_budget = self._is_retry = False
        self._ceiling_bytes: float = float("inf")  # after running out of memory
        self._share = 1.0  # of the budget, for the same reason
        self._report = chunked.Report(before_computing=self._before_computing, after_reading=self._after_reading)
        self._reports: list[chunked.Report] = []
        self._begin_step()

    def _begin_step(self) -> None:
        self._calls: list[Batch] = []  # the first few
        self._most_calls = self._predicted_bytes = self._floor_bytes = self._estimated_bytes = 0
        self._cause: str | None = None
        self._is_over = self._has_learnt = False

    @property
    def target_bytes(self) -> int:
        return int(min((self.record.budget_bytes or 0) * self._share, self._ceiling_bytes) * (1 - _MARGIN))

    def begin(self, name: str, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> PlannedCall | None:
        """For a call of the model's part `name`. None if another thread's is running."""
        if self.step is not None:
            if self.step.running is not None:
                return None
            self.settle()
        index, batch = ModelIndex.of(module), describe_call(args, kwargs)
        batch = Batch((name, index.state(module), batch.kind), batch.shapes)
        if not self._has_budget:
            model = self._model() or module
            self.record.budget_bytes = self._options.limit.in_bytes(
                model, index.device, self._optimizer, assume_adam=True
            )
            self._has_budget = True
        if (step := self.step) is None:
            step = self.step = LiveStep(index, self)
            self._reports = chunked.open_reports()
            self._reports.append(self._report)
        if self._is_measured(batch):
            measure_from_here(step)
        if batch.kind not in self._gradient_bytes:
            nbytes = sum(local_bytes(weight) for weight in module.parameters() if weight.requires_grad)
            remember(self._gradient_bytes, batch.kind, 0 if index.is_sharded else nbytes, _MOST_KINDS)
        for earlier in step.calls:
            earlier.note_rest()
        call = PlannedCall(step, batch, (args, kwargs))
        call.follows_blocks = self._hides_outputs or step.meter is not None
        step.begin(call)
        self._calls += [batch] * (len(self._calls) < _SAMPLES_PER_TRACE)
        return call

    def wrappers_of_last(self, name: str, args: tuple, kwargs: dict[str, Any]) -> dict[str, Wrapper]:
        """Those of the latest call in flight that had such arguments."""
        shapes = describe_call(args, kwargs).shapes
        calls = [] if self.step is None else self.step.calls
        return next(
            (call.wrappers for call in calls[::-1] if (call.batch.kind[0], call.batch.shapes) == (name, shapes)), {}
        )

    def _is_measured(self, batch: Batch) -> bool:
        if self._unanswered[batch.kind] >= _TRACES_WITHOUT_BACKWARD:
            return False
        if self._is_sample_due or self._unmeasured_steps >= _STEPS_PER_SAMPLE or batch.kind not in self._gradient_bytes:
            return True
        if self._samples and batch not in self._measured and not self._calls:
            self._samples -= 1
            return True
        return False

    def choose(self, call: PlannedCall, module: nn.Module, first: Batch | None, is_compiled: bool) -> None:
        """`first` is what enters the first block, unless that happens inside a compiled graph."""
        step, key = call.step, (call.batch.kind, first and first.kind, is_compiled)
        if (planner := self._planners.get(key)) is None:
            planner = KindPlanner(self._options.minimize, self._options.tier, step.device, is_compiled)
        remember(self._planners, key, planner, _MOST_KINDS)
        shapes = call.batch.shapes + (() if first is None else first.shapes) or ((1,),)
        room = Room(self.target_bytes)
        if not planner.batches:
            is_answered = self._unanswered[call.batch.kind] < _TRACES_WITHOUT_BACKWARD
            choice = Choice(is_traced=planner.may_trace and is_answered)
            call.cause = "it was the first of its kind, so it ran with every block replayed"
            self._drop_kept(step.calls[:-1], float("inf"))
        else:
            room = self._room_for(call, planner.outlook(rounded := planner.rounded(shapes)))
            choice = planner.choose(rounded, room, is_whole=call.is_whole)
            if self._is_retry and not choice.is_over:
                choice = planner.all_replayed(rounded, is_traced=False)
            shapes = shapes if choice.is_traced else rounded
        call.start_with(planner, shapes, room, choice)
        self._is_over |= choice.is_over
        is_new_over = choice.is_over and self._measured.get(call.batch) is None
        if step.meter is None and (
            choice.is_traced or is_new_over or call.cause or (call.position and not choice.outlook)
        ):
            if self._unanswered[call.batch.kind] < _TRACES_WITHOUT_BACKWARD:
                start = self._start_per_input_byte.get(call.batch.kind, 1) * call.input_bytes
                measure_from_here(step)
                call.unseen, call.is_whole = [Span(call.start, call.start + 1, int(start), False)], first is None
                step.update_unseen(call)
        elif call.is_whole and call.input_bytes:
            remember(self._start_per_input_byte, call.batch.kind, call.account.level / call.input_bytes, _MOST_KINDS)
        if choice.is_traced:
            planner.is_being_traced = True
            if is_compiled and not is_distributed():
                call.trial = trial_of(module, *call.arguments)
            else:
                call.tracer = Tracer(module, call.account, step.device)
        del call.arguments
        self._note_prediction(step.calls)

    def _room_for(self, call: PlannedCall, outlook: Outlook) -> Room:
        earlier, target = call.step.calls[:-1], self.target_bytes
        if self._sharing.is_alone(earlier):
            return Room(target)
        gradients = self._gradient_bytes.get(call.batch.kind, 0)
        excess = self._sharing.peak([*(each.load() for each in earlier), outlook.floor], gradients) - target
        if earlier and (excess > 0 or len(earlier) > self._sharing.most_earlier_calls):
            call.cause = f"{len(earlier) + 1} calls were in flight before backward, and the earlier ones kept too much"
            if len(earlier) > self._sharing.most_earlier_calls:
                measure_from_here(call.step)
            self._drop_kept(earlier, excess)
        room = self._sharing.room(target, [each.load() for each in earlier], outlook.floor, gradients)
        cut = (room.peak_bytes - sum(outlook.floor)) % max(target // _ROOM_STEPS, 1)
        return Room(room.peak_bytes - cut, None if room.held_bytes is None else room.held_bytes - cut)

    @staticmethod
    def _drop_kept(calls: list[PlannedCall], nbytes: float) -> None:
        for call in calls:
            nbytes -= call.drop_kept(nbytes)

    def _note_prediction(self, calls: list[PlannedCall]) -> None:
        if known := [call for call in calls if call.outlook is not None]:
            gradients = self._gradient_bytes.get(known[0].batch.kind, 0)
            predicted = self._sharing.peak([call.load() for call in known], gradients)
            floor = self._sharing.peak([call.outlook.floor for call in known], gradients)  # type: ignore[union-attr]
            self._predicted_bytes = max(self._predicted_bytes, predicted)
            self._floor_bytes = max(self._floor_bytes, floor)

    def end(self, call: PlannedCall, result: Any) -> None:
        call.step.end(call, result)
        call.figures = call.figures._replace(end_bytes=call.account.level)
        self._hides_outputs |= not call.outputs and call.token() is not None
        if call.token() is None:
            self.settle()

    def fail(self, call: PlannedCall, error: BaseException) -> None:
        call.step.fail(error)
        self.settle()

    def before_backward(self, calls: list[PlannedCall], outside: list[Any]) -> None:
        assert self.step is not None
        elements = sum(map(_compat.output_elements, outside)) / max(len(calls), 1)
        was_measured = self.step.meter is not None
        if any([call.before_backward(elements) for call in calls if call.choice is not None]):
            self._drop_kept(self.step.calls, float("inf"))
        if any(call.cause for call in self.step.calls):
            measure_from_here(self.step)
        if not was_measured and self.step.meter is not None:
            self.step.meter.notice(
                [tensor for node in outside for tensor in _compat.saved_by(node) if not tensor.is_leaf]
            )
        for call in self.step.calls:
            if not call.is_reached:
                call.note_rest()
                if call.tracer is not None:
                    call.tracer.begin_backward()

    def _before_computing(self, nbytes: int) -> None:
        calls = [] if self.step is None else [call for call in self.step.calls if call.choice is not None]
        if calls and calls[-1].before_computing_logits(nbytes):
            self._drop_kept(calls, float("inf"))

    def _after_reading(self, nbytes: int) -> None:
        if self.step is not None and self.step.meter is None and any(call.cause for call in self.step.calls):
            level = sum(call.load().resting_bytes for call in self.step.calls)
            self._estimated_bytes = max(self._estimated_bytes, level + nbytes)

    def after_backward(self, calls: list[PlannedCall]) -> None:
        if len(calls) > 1:
            self._sharing.waiting_bytes = None
        elif calls and self.step is not None and len(self.step.calls) > 1:
            self._sharing.waiting_bytes = 0
        self.settle()

    def settle(self) -> None:
        """Learn from the calls that have ended, and end the step if none is left."""
        if (step := self.step) is None or step.running is not None:
            return
        finished = step.take_finished()
        trained = [call for call in finished if call.is_reached and call.choice is not None and not step.has_failed]
        if not step.calls:
            self.step, allocator_bytes = None, step.close()
            self._reports.remove(self._report)
            self._report.materialised.clear()
        try:
            self._learn(step, trained)
        finally:
            for call in finished:
                self._cause = self._cause or call.cause
                if call.choice is not None and call.choice.is_traced:
                    call.planner.is_being_traced = False
                    self._unanswered[call.batch.kind] += not (call.is_reached or step.has_failed)
                call.release()
        if not step.calls:
            self._end_step(step, allocator_bytes)

    def _learn(self, step: LiveStep, calls: list[PlannedCall]) -> None:
        for call in calls:
            self._unanswered.pop(call.batch.kind, None)
            self._most_calls = max(self._most_calls, call.position + 1)
            if call.tracer is not None or call.trial is not None:
                self._learn_trace(call)
        is_alone = self._most_calls == 1 and not step.calls
        for call in calls:
            assert call.choice is not None
            planner, solution = call.planner, call.choice.solution
            if not planner.batches:
                continue
            if call.cause or call.choice.is_traced:
                solution = planner.predict(call.shapes, call.strategies)
                if step.meter is not None and planner.is_compiled and call.is_whole:
                    planner.correct(call.shapes, call.account.finish(), solution.peak_bytes)
                    solution = planner.predict(call.shapes, call.strategies)
                call.choice = dataclasses.replace(call.choice, solution=solution, outlook=planner.outlook(call.shapes))
            if step.meter is not None and is_alone and (call.is_whole or planner.is_in_doubt):
                if not (call.choice.is_traced and planner.is_compiled and call.tracer):
                    planner.correct(call.shapes, max(call.account.finish(), self._estimated_bytes), solution.peak_bytes)
            assert call.outlook is not None
            self._sharing.note(call.position, call.outlook.floor)
            self.record.note_plan(solution, call.outlook)
            if call.choice.is_traced:
                self._is_over |= (
                    planner.table(call.shapes).floor_bytes() + call.outlook.added_bytes > call.room.peak_bytes > 0
                )
        if self._has_learnt:
            self._note_prediction([*calls, *step.calls])
            if (share := self._options.limit.share) is not None and calls and calls[0].outlook is not None:
                loads = [(call.outlook or calls[0].outlook).unwrapped for call in (*calls, *step.calls)]
                unwrapped = self._sharing.peak(loads, self._gradient_bytes.get(calls[0].batch.kind, 0))
                self.record.budget_bytes = max(self.record.budget_bytes or 0, int(share * unwrapped))

    def _learn_trace(self, call: PlannedCall) -> None:
        call.planner.learn(call.shapes, *call.take_trace(), not call.is_whole)
        self._has_learnt, self._samples = True, _SAMPLES_PER_TRACE
        self._measured.clear()

    def _end_step(self, step: LiveStep, allocator_bytes: int) -> None:
        calls, cause, is_over = self._calls, self._cause, self._is_over
        measured = None if step.meter is None else max(step.meter.finish(), self._estimated_bytes)
        if step.is_out_of_memory:
            self._back_off()
        if step.has_failed or not step.has_backward:
            return self._begin_step()
        self._sharing.expected_calls = max(self._most_calls, 1)
        if measured is not None and step.is_whole and self._most_calls > 1 and self._predicted_bytes:
            self._sharing.shortfall *= max(measured / self._predicted_bytes, 1)
        self._is_sample_due = self._has_learnt or cause is not None
        self._unmeasured_steps = 0 if step.is_whole else self._unmeasured_steps + 1
        self._is_retry = False
        if measured is not None:
            remember(self._measured, calls[0], measured, _MOST_BATCHES)
        if allocator_bytes > max(self.record.budget_bytes or 0, measured or 0):
            self._ceiling_bytes = self.target_bytes * (self.record.budget_bytes or 0) / allocator_bytes
            measured = allocator_bytes
        known = self._measured.get(calls[0]) if is_over else None
        self._begin_step()
        self.record.note_step(measured, known, None if is_over else cause or "its plan was predicted to need less")

    def _back_off(self) -> None:
        if self._predicted_bytes > self._floor_bytes:
            halfway = (self._predicted_bytes + self._floor_bytes) / 2
            self._ceiling_bytes = min(self._ceiling_bytes, halfway, _BACK_OFF * self._predicted_bytes)
        elif not self._is_retry:  # it kept nothing, so the batch may be what is too large
            self._share *= _BACK_OFF
        self._is_retry = True
        self.record.note_back_off(self.target_bytes)
