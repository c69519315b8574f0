"""Steers the steps of one model under `autofit`: gives each call its plan, and follows it to its end."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from torch import nn

from ckptwrap import _compat, chunked
from ckptwrap.adaptive.eager_trial import trial_of
from ckptwrap.adaptive.kinds import Choice, KindPlanner
from ckptwrap.adaptive.learning import MORE_CALLS, Learner, StepNotes
from ckptwrap.adaptive.planned_call import PlannedCall
from ckptwrap.adaptive.planners import AutofitOptions, Planners, head_for
from ckptwrap.adaptive.prediction.evidence import Outlook
from ckptwrap.adaptive.prediction.sharing import Room
from ckptwrap.measure.live.describing import Batch, ModelIndex, describe_call, describe_input, tensors_in
from ckptwrap.measure.live.step import LiveStep, UnseenSpan, remove_stopped_modes
from ckptwrap.measure.sandbox import is_distributed
from ckptwrap.measure.tracing.tracer import Tracer
from ckptwrap.planning import allocator
from ckptwrap.planning.model.growth import Shapes
from ckptwrap.planning.recent import remember
from ckptwrap.snapshot import memory
from ckptwrap.wrapper import Wrapper

_MOST_KINDS = 32
_MOST_OVERTAKEN = 2
_ROOM_STEPS = 256  # a shared budget is rounded down to one of these, so that solutions can be used again
_WORTH_TILES = 0.97  # of the floor without them, where neither fits
_NOTICED = 1.02
_ALL = float("inf")
_FIRST = "it was the first of its kind, so it ran with every block replayed"


class Controller:
    """What one process has learnt of one model's steps. `model` returns that, or None if it is not known."""

    def __init__(self, options: AutofitOptions, optimizer: Any, model: Callable[[], nn.Module | None]) -> None:
        self._options, self._optimizer, self._model = options, optimizer, model
        self._learner = Learner(options.limit, is_exact=options.tiles is None)
        self.record, self._sharing, self._sampling = self._learner.record, self._learner.sharing, self._learner.sampling
        self._step: LiveStep | None = None
        self._planners = Planners(options)
        self._start_per_input_byte: dict[Hashable, float] = {}  # what is held on reaching the first block
        self._has_budget = self._hides_outputs = False
        self._report = chunked.Report()  # of the step
        self._reports: list[chunked.Report] = []
        # The last call's, which also serve calls without gradients.
        self.head = head_for(self.record.budget_bytes)
        self.has_chunked = False  # so the step does not leave its head to another library
        self.tiled_wrappers: Mapping[str, Wrapper] = {}

    def begin(self, name: str, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> PlannedCall | None:
        """For a call of the model's part `name`. None if another thread's is running."""
        if self._step is not None and self._step.running is not None:
            return None
        index, batch = ModelIndex.of(module), describe_call(args, kwargs)
        batch = Batch((name, index.state(module), batch.kind), batch.shapes)
        self.settle()
        if self._step is not None and all(map(self._awaits_nothing, self._step.calls)):
            self.settle(abandon=True)
        if not self._has_budget:
            limit, model = self._options.limit, self._model() or module
            obstacle = allocator.switch_segments_on(index.device)
            self.record.has_segments, self.record.notes = obstacle is None, allocator.notes_on(obstacle, index.device)
            self.record.budget_bytes = limit.in_bytes(model, index.device, self._optimizer, assume_adam=True)
            self._has_budget = True
        if (step := self._step) is None:
            step = self._step = LiveStep(index, self)
            self._learner.notes, self._reports = StepNotes(batch), chunked.open_reports()
            self._report = chunked.Report(
                before_computing=self._before_computing,
                after_reading=self._after_reading,
                before_chunks=self._before_chunks,
            )
            self._reports.append(self._report)
            self._learner.scoring_bytes = chunked.take_scoring_bytes()
        if is_new := batch.kind not in self._learner.gradient_bytes:
            nbytes = sum(memory.local_bytes(weight) for weight in module.parameters() if weight.requires_grad)
            remember(self._learner.gradient_bytes, batch.kind, 0 if index.is_sharded else nbytes, _MOST_KINDS)
        if self._sampling.wants(batch, is_new=is_new, is_first=not step.calls):
            step.measure()
        for earlier in step.calls:
            earlier.note_rest()
        call = PlannedCall(step, batch, (args, kwargs))
        call.follows_blocks = self._hides_outputs or step.meter is not None
        step.begin(call)
        return call

    def _awaits_nothing(self, call: PlannedCall) -> bool:
        """As for an output that is left in a variable. In a loop of forwards alone, one always is."""
        return call.times_overtaken >= _MOST_OVERTAKEN or self._sampling.is_inference(call.batch.kind)

    def wrappers_of_last(self, name: str, args: tuple, kwargs: dict[str, Any]) -> Mapping[str, Wrapper]:
        """Those of the latest call in flight that had such arguments."""
        wanted, calls = (name, describe_call(args, kwargs).shapes), [] if self._step is None else self._step.calls
        return next((call.wrappers for call in calls[::-1] if (call.batch.kind[0], call.batch.shapes) == wanted), {})

    def choose(
        self, call: PlannedCall, module: nn.Module, inputs: tuple[tuple, dict] | None, is_compiled: bool
    ) -> None:
        """`inputs` are the arguments of the first block, unless that is inside a compiled graph."""
        step, first = call.step, Batch(None, ()) if inputs is None else describe_input(*inputs)
        key, shapes = (call.batch.kind, first.kind, is_compiled), call.batch.shapes + first.shapes or ((1,),)
        is_inference, learner = self._sampling.is_inference(call.batch.kind), self._learner
        get = functools.partial(self._planners.get, key, step.device, self.record.budget_bytes, is_compiled=is_compiled)
        if (planner := get(is_tiled=False)).has_fallback and not planner.evidence.batches:
            nbytes = sum(t.numel() * t.itemsize for t in memory.tensor_arguments(*inputs or ((), {}))[:1])
            if learner.target.is_retry or self._planners.needs_tiles(key, shapes, nbytes, learner.target_bytes):
                planner = get(is_tiled=True)
        found = self._choice_of(planner, call, shapes, is_inference)
        if found[0].is_over and planner.has_fallback:
            other = self._choice_of(tiled := get(is_tiled=True), call, shapes, is_inference)
            if not other[0].is_over or other[0].solution.peak_bytes < _WORTH_TILES * found[0].solution.peak_bytes:
                planner, found = tiled, other
        choice, shapes, room = found
        is_unknown = (
            call.cause or choice.is_traced or (choice.is_over and not self._learner.knows_floor(len(step.calls)))
        )
        if call.is_whole or (is_unknown and not is_inference):
            self._measure_from_first_block(call, inputs)
        if choice.outlook is None:
            self._drop_kept(step.calls[:-1], _ALL)
        if choice.is_traced:
            planner.is_being_traced = True
            if is_compiled and not is_distributed():
                call.trial = trial_of(module, *call.arguments)
            else:
                call.tracer = Tracer(module, call.account, step.device)
        call.start_with(planner, shapes, room, choice)
        if step.would_miss(self.record.budget_bytes or 0, learner.gradient_bytes.get(call.batch.kind, 0)):
            call.counts_all_saves = not is_inference
            call.follows_tail = choice.outlook is not None and not is_inference and self._sampling.affords_tail
        self.head, self.tiled_wrappers = planner.chunking.head, call.wrappers if planner.chunking.tiles else {}
        self._report.is_trying_tiles |= choice.outlook is None or choice.is_traced
        self._learner.notes.is_over |= choice.is_over and not any(map(_keeps_anything, step.calls[:-1]))
        self._learner.notes.is_next_due |= choice.is_worth_measuring and not call.is_whole
        self._learner.note_prediction(step.calls)

    def _choice_of(
        self, planner: KindPlanner, call: PlannedCall, shapes: Shapes, is_inference: bool
    ) -> tuple[Choice, Shapes, Room]:
        if not planner.evidence.batches:
            call.cause = _FIRST if planner.can_be_traced else None
            return Choice(is_traced=planner.may_trace and not is_inference), shapes, Room(self._learner.target_bytes)
        room = self._room_for(call, planner.evidence.outlook(rounded := planner.evidence.rounded(shapes)))
        choice = planner.choose(rounded, room, is_whole=call.is_whole)
        if (self._learner.target.is_retry and not choice.is_over) or (choice.is_traced and is_inference):
            choice = planner.all_replayed(rounded, is_traced=False)
        return choice, shapes if choice.is_traced else rounded, room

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
        earlier, target, sharing = call.step.calls[:-1], self._learner.target_bytes, self._sharing
        if not (earlier or sharing.most_earlier_calls):
            return Room(target)
        gradients = self._learner.gradient_bytes.get(call.batch.kind, 0)
        excess = sharing.peak([*(each.load() for each in earlier), outlook.floor], gradients) - target
        if len(earlier) > sharing.most_earlier_calls or (excess > 0 and any(map(_keeps_anything, earlier))):
            call.cause = MORE_CALLS
            self._drop_kept(earlier, excess)
        room = sharing.room(target, [each.load() for each in earlier], outlook.floor, gradients)
        cut = room.held_bytes % max(target // _ROOM_STEPS, 1) if room.held_bytes and room.held_bytes > 0 else 0
        return Room(room.peak_bytes - cut, (room.held_bytes or 0) - cut)

    @staticmethod
    def _drop_kept(calls: list[PlannedCall], nbytes: float) -> None:
        for call in calls:
            nbytes -= call.drop_kept(nbytes)

    def end(self, call: PlannedCall, result: Any, error: BaseException | None) -> None:
        if error is None:
            call.step.end(call, result)
            if call.follows_tail and call.token() is not None:
                call.step.follow_tail(call)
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
        self._judge_tails(step.calls)
        more = [call.before_backward(sum(sizes) / len(calls), retains_graph) for call in calls if call.has_plan]
        if any(call.cause for call in calls) and not self._sampling.is_inference(calls[0].batch.kind):
            step.measure()
        if step.meter is not None and not was_measured:
            step.meter.notice(
                [tensor for node in outside for tensor in _compat.saved_by(node) if not memory.is_weight(tensor)]
            )
            # The loss's forward had at least the operands and the result of its largest operator beside those.
            self._learner.notes.unmetered_bytes = max(
                self._learner.notes.unmetered_bytes, step.meter.level + 2 * 4 * max(sizes, default=0) * any(more)
            )
        for call in step.calls:
            if step.meter is not None and not call.is_reached:
                call.note_rest()
                if call.tracer is not None:
                    call.tracer.begin_backward()
        if any(more):
            self._drop_kept(step.calls, _ALL)

    def _judge_tails(self, calls: list[PlannedCall]) -> None:
        if not any(call.tail_bytes for call in calls):
            return
        notes, earlier = self._learner.notes, 0
        # The estimate of a step that runs at the floor is over the budget in any case.
        limit = max((self.record.budget_bytes or 0) - self._learner.scoring_bytes, _NOTICED * notes.predicted_bytes)
        for call in calls:
            if peak := call.tail_peak_above(limit - earlier):
                notes.unmetered_bytes = max(notes.unmetered_bytes, earlier + peak)
            if call is not calls[-1]:
                earlier += call.load().resting_bytes

    def _planned_calls(self) -> list[PlannedCall]:
        return [] if self._step is None else [call for call in self._step.calls if call.has_plan]

    def _before_computing(self, nbytes: int) -> None:
        calls = self._planned_calls()
        if calls and calls[-1].before_computing_logits(nbytes):
            self._drop_kept(calls, _ALL)

    def _before_chunks(self, token_bytes: float, tokens: int) -> None:
        calls = self._planned_calls()
        if calls and calls[-1].before_chunks(token_bytes) and _compat.backward_id() == -1:
            self._drop_kept(calls, _ALL)
            self._after_reading(int(token_bytes * tokens))

    def _after_reading(self, nbytes: int) -> None:
        if (step := self._step) is not None and step.meter is None and any(call.cause for call in step.calls):
            level = sum(call.load().resting_bytes for call in step.calls)
            self._learner.notes.unmetered_bytes = max(self._learner.notes.unmetered_bytes, level + nbytes)

    def after_backward(self, calls: list[PlannedCall]) -> None:
        if calls and self._step is not None and len(self._step.calls) > 1:
            self._sharing.shares_backward = len(calls) > 1
        self.settle()

    def on_stop(self, step: LiveStep) -> None:
        if step is self._step and self._report in self._reports:
            self._reports.remove(self._report)

    def close(self) -> None:
        """Stop following the calls in flight. Their backward can still run."""
        self.settle(abandon=True)
        remove_stopped_modes()

    def settle(self, *, abandon: bool = False) -> None:
        """Learn from the calls that have ended, and end the step if none is left."""
        if (step := self._step) is None or step.running is not None:
            return
        finished, notes = step.take_finished(abandon=abandon), self._learner.notes
        if not step.calls:
            step.close()
            self._step = None
        ended = [call for call in finished if call.is_reached and call.has_plan]
        retiled = [c for c in ended if c.planner.learn_tiles(self._report, c.shapes, is_traced=c.choice.is_traced)]
        self.has_chunked |= bool(self._report.chunked)
        try:
            if not step.has_failed:
                self._learner.learn(step, ended)
        finally:
            for call in finished:
                notes.cause = notes.cause or call.cause
                if call in retiled and (self._report.has_given_up or not call.choice.is_traced):
                    call.evidence.is_in_doubt = call.evidence.is_outdated = True
                    notes.is_over = False  # the modules inside those that ran whole are still to be tried
                notes.unanswered += not call.is_reached
                if call.has_plan and call.choice.is_traced:
                    call.planner.is_being_traced = False
                if call.is_reached or (step.meter is not None and not step.has_failed):
                    self._sampling.note_backward(call.batch.kind, call.is_reached)
                self._sampling.note_tail(call.tail_operators)
                call.release()
        if not step.calls:
            self._learner.end_step(step)


def _keeps_anything(call: PlannedCall) -> bool:
    return call.has_plan and any(call.choice.solution.held_bytes.values())
