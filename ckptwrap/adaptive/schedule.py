"""Decides which steps are measured. Measuring multiplies a step's host time, so most steps are only watched."""

from collections.abc import Hashable

from ckptwrap.measure.live.describing import Batch
from ckptwrap.measure.live.step import MOST_WITHOUT_BACKWARD
from ckptwrap.planning.recent import remember

_STEPS_PER_SAMPLE = 512
_SAMPLES_PER_TRACE = 4  # this many batches of new sizes are measured after each trace
_MOST_BATCHES = 256
_TAIL_OPERATORS_PER_STEP = 128  # a longer tail, as with a teacher's forward, is followed in fewer steps


class Schedule:
    """Measures a new kind of call, the step after one that taught something, a few new sizes, and a regular sample."""

    def __init__(self) -> None:
        self._measured: dict[Batch, None] = {}  # the first calls of steps, since the last trace
        self._unanswered: dict[Hashable, int] = {}  # by kind, measured calls without a backward
        self._samples = self._unmeasured_steps = self._tail_operators = 0
        self._is_due = False

    def is_inference(self, kind: Hashable) -> bool:
        return self._unanswered.get(kind, 0) >= MOST_WITHOUT_BACKWARD

    def wants(self, batch: Batch, *, is_new: bool, is_first: bool) -> bool:
        """Whether to measure from this call on. `is_new` says that its kind is new, and `is_first` that its step is."""
        if self.is_inference(batch.kind):
            return False
        is_due = self._is_due or self._unmeasured_steps >= _STEPS_PER_SAMPLE
        if is_new or (is_first and is_due):
            return True
        if is_first and self._samples and batch not in self._measured:
            self._samples -= 1
            return True
        return False

    @property
    def affords_tail(self) -> bool:
        return self._tail_operators < _TAIL_OPERATORS_PER_STEP

    def note_tail(self, operators: int) -> None:
        """Account for a call's tail. `operators` is 0 if the tail was not followed."""
        self._tail_operators = max(self._tail_operators + operators - _TAIL_OPERATORS_PER_STEP, 0)

    def note_trace(self) -> None:
        self._samples = _SAMPLES_PER_TRACE
        self._measured.clear()

    def note_backward(self, kind: Hashable, has_come: bool) -> None:
        if has_come:
            self._unanswered.pop(kind, None)
        else:
            remember(self._unanswered, kind, self._unanswered.get(kind, 0) + 1, _MOST_BATCHES)

    def note_step(self, batch: Batch, *, is_whole: bool, is_next_due: bool) -> None:
        self._is_due, self._unmeasured_steps = is_next_due, 0 if is_whole else self._unmeasured_steps + 1
        if is_whole:
            remember(self._measured, batch, None, _MOST_BATCHES)
