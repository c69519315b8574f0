"""Learns a step's peak from the steps before it, and picks each batch's memory ratio."""

import collections
import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ckptwrap._pickling import pickled_as
from ckptwrap.measure.meter import device_of
from ckptwrap.planning.budget import Budget, check_optimizer, parse_budget
from ckptwrap.planning.overruns import Overruns
from ckptwrap.planning.sizes import format_bytes
from ckptwrap.strategies.elastic.ratios import MeasuredStep, highest_ratio, peak_bounds
from ckptwrap.strategies.elastic.recorded_step import RecordedStep

_FORMAT = "ckptwrap-elastic"
_VERSION = 1
_REMEMBERED_STEPS = 128


@pickled_as("elastic controller")
class LinearMemoryController:
    """Gives each batch the highest memory ratio that is known to fit `budget`. The first runs fully checkpointed.

    Pass it to `ElasticModuleMixin.register_memory_controller`, and run forward and backward inside `record()`.

    Args:
        budget: The peak above parameters and gradients: bytes, a size such as "6GiB", or "auto" for what the device
            has free at the first forward.
        optimizer: Its state, if not yet allocated, is set aside from what is free.
    """

    def __init__(self, budget: Budget, *, optimizer: torch.optim.Optimizer | None = None) -> None:
        self._limit = parse_budget(budget)
        if self._limit.share is not None:
            raise ValueError(
                f"a budget of {budget!r} is a share of the unwrapped peak, which differs from batch to batch. "
                "Give bytes, a size such as '6GiB', or 'auto'."
            )
        check_optimizer(optimizer)
        self.budget_bytes = self._limit.nbytes
        self._optimizer = optimizer
        self._device = torch.device("cpu")
        self._samples: collections.deque[MeasuredStep] = collections.deque(maxlen=_REMEMBERED_STEPS)
        self._step: RecordedStep | None = None
        self._last: dict[str, float] = {}
        self._warned: set[str] = set()
        self._overruns = Overruns()

    def __repr__(self) -> str:
        budget = "auto" if self.budget_bytes is None else format_bytes(self.budget_bytes)
        return f"{type(self).__name__}({budget!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_step": None, "_overruns": None}  # a model may be copied in the middle of a step

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _overruns=Overruns())

    def get_mem_ratio(self, input_size: float) -> float:
        """Return the ratio that a batch of this size would get now. A ratio of 0 checkpoints every block."""
        if not 0 <= input_size < math.inf:
            raise ValueError(f"an input's size must be a finite number of at least 0, not {input_size!r}.")
        return highest_ratio(self._samples, input_size, self.budget_bytes or 0)

    @contextmanager
    def record(self) -> Iterator[None]:
        """Measure the forward and backward of one batch, and learn from it. A step that raises teaches nothing."""
        if self._step is not None:
            raise RuntimeError("record() is already open on this controller. Use one for each batch, without nesting.")
        self._step = step = RecordedStep(self._device, (self.budget_bytes or 0) // 200)
        try:
            yield
        finally:
            self._step = None
            step.close()
        if not step.size or step.device != self._device:  # evaluation, an empty batch, or a model that has moved
            return
        if not step.ran_backward:
            self._warn_once("backward", "no backward ran inside record(), so the controller learned nothing from it.")
            return
        self._learn(step, step.size)

    def _learn(self, step: RecordedStep, size: float) -> None:
        peak_bytes, dropped = step.finish()
        bound = float(peak_bounds(self._samples, size, [step.ratio])[0])
        self._samples.append(MeasuredStep(size, peak_bytes, dropped, max(peak_bytes / max(bound, 1), 1.0)))
        self._last = {"input_size": size, "mem_ratio": step.exact_ratio, "peak_bytes": peak_bytes}
        cause = (
            "although earlier steps said that it would fit. Make `_get_input_size` reflect what memory depends on."
            if step.ratio
            else "with every block checkpointed. Raise the budget, or use smaller batches."
        )
        assert self.budget_bytes is not None
        self._overruns.judge(f"a batch of size {size:g}", peak_bytes, self.budget_bytes, cause, f", {cause}")

    def _warn_once(self, key: str, message: str) -> None:
        if key not in self._warned:
            self._warned.add(key)
            warnings.warn(message, stacklevel=2)

    def begin_forward(self, module: nn.Module, size: float) -> tuple[float, RecordedStep | None]:
        """Return this forward's ratio, and the step that is being recorded, if any. The mixin calls this."""
        self.follow(module)
        if self.budget_bytes is None:
            self.budget_bytes = self._limit.in_bytes(module, self._device, self._optimizer)
        if (step := self._step) is None:
            if not self._samples:
                self._warn_once("record", "every block is checkpointed until steps run inside `controller.record()`.")
            return self.get_mem_ratio(size), None
        if step.size is None:
            step.ratio, step.size = self.get_mem_ratio(size), size
        elif step.size != size:
            raise ValueError(
                f"one record() saw inputs of sizes {step.size:g} and {size:g}. Give each micro-batch a record() of "
                "its own, or override `_get_input_size` so that all modules of one step agree."
            )
        return step.ratio, step

    def follow(self, module: nn.Module) -> None:
        """Measure on this module's device from now on. The mixin calls this."""
        if not any(weight.is_meta for weight in module.parameters()):
            self._device = device_of(module)

    def log(self) -> dict[str, float]:
        """Return the last recorded step's `input_size`, `mem_ratio` and `peak_bytes`."""
        return dict(self._last)

    def state_dict(self) -> dict[str, Any]:
        """Return what the controller has learned, as plain data. A run may resume with another budget."""
        return {"format": _FORMAT, "version": _VERSION, "samples": [sample.to_list() for sample in self._samples]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned. Raises ValueError, and changes nothing, if that is damaged or too new."""
        if not isinstance(state_dict, Mapping) or state_dict.get("format") != _FORMAT:
            raise ValueError(f'this is not the state of a LinearMemoryController: it lacks "format": "{_FORMAT}".')
        if (version := state_dict.get("version")) != _VERSION:
            raise ValueError(f"this controller state has version {version!r}, and this release reads {_VERSION}.")
        try:
            samples = [MeasuredStep.from_list(sample) for sample in state_dict["samples"]]
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"this controller state is damaged: {error}.") from None
        self._samples = collections.deque(samples, maxlen=_REMEMBERED_STEPS)
