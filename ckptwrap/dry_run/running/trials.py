"""Trial steps in a dry run. They give the same figures every time, so none runs twice."""

from typing import Any, NamedTuple

from torch import nn

from ckptwrap import chunked
from ckptwrap.dry_run.running.run import DryRun
from ckptwrap.measure.sandbox import Step
from ckptwrap.measure.trace import Trace
from ckptwrap.measure.trials import NOTHING_CHUNKED, Trials
from ckptwrap.modules.blocks import Selector


class DryStep(NamedTuple):
    """One step's figures. Its seconds are predicted, and those of its kernels alone."""

    peak_bytes: int
    seconds: float
    offloaded_bytes: int


class DryTrials(Trials):
    """`Trials` for use while `run` is running."""

    def __init__(self, run: DryRun, model: nn.Module, step: Step, selector: Selector | None) -> None:
        super().__init__(model, step, selector)
        self._dry_run = run
        self._traces: dict[str, tuple[Trace, chunked.Report]] = {}
        self._steps: dict[str, DryStep] = {}

    def trace(self, chunking: chunked.Chunking = NOTHING_CHUNKED) -> tuple[Trace, chunked.Report]:
        if (key := repr(chunking)) not in self._traces:
            self._traces[key] = super().trace(chunking)
        return self._traces[key]

    def measure(self, behaviours: dict[int, Any]) -> int:
        return self.step_with(behaviours).peak_bytes

    def step_with(self, behaviours: dict[int, Any]) -> DryStep:
        run = self._dry_run
        if (key := repr((behaviours, self.first_call_findings(), run.kernels.assumptions.true))) not in self._steps:
            self._steps[key] = self.run_anew(behaviours)
        return self._steps[key]

    def run_anew(self, behaviours: dict[int, Any]) -> DryStep:
        run = self._dry_run
        try:
            start, peak = run.seconds, super().measure(behaviours)
        except Exception:
            run.memory.failed_steps.append(run.meter)
            raise
        return DryStep(peak, run.seconds - start, run.on_tier.finish())
