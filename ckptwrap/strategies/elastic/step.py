"""Measures one step for the elastic controller: its peak, and what each checkpointed block dropped."""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ckptwrap import _compat
from ckptwrap.engine import operators
from ckptwrap.engine.options import CallOptions
from ckptwrap.measure.live.surrounded import SurroundedStep
from ckptwrap.modules import routing
from ckptwrap.snapshot import memory
from ckptwrap.wrapper import Wrapper, wrapper_of

_WEIGHTS = "_ckptwrap_block_weights"
_WEIGH_AGAIN = 1.5  # times the size last weighed at: attention's share grows with size


@dataclass(frozen=True)
class _Reporting:
    """A behaviour that runs `wrapper`, and reports the bytes that it drops."""

    wrapper: Wrapper
    report: Callable[[int], None]

    def call(self, module: nn.Module, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return self.wrapper.call(module, forward, args, kwargs)
        return self.wrapper.run(module, forward, args, kwargs, CallOptions(report_bytes=self.report))


class _Allocations(_compat.DispatchMode):
    """Adds up the bytes of new results, for the block that started last and has not ended."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.nbytes = [1] * count
        self.block: int | None = None

    def enter(self, block: int | None, *_: Any) -> None:
        self.block = block

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.block is not None and not operators.facts_of(func).is_view:
            self.nbytes[self.block] += sum(map(memory.size_of, memory.dense_tensors(result)))
        return result


def _weights_of(module: nn.Module, blocks: Sequence[nn.Module], size: float, stack: ExitStack) -> list[int]:
    """The blocks' relative sizes. If they are due to be measured, the list fills while `stack` is open."""
    weighed_at, weights = vars(module).get(_WEIGHTS, (0, []))
    if len(weights) == len(blocks) and size <= _WEIGH_AGAIN * weighed_at:
        return weights
    counter = stack.enter_context(_Allocations(len(blocks)))
    for index, block in enumerate(blocks):
        stack.enter_context(block.register_forward_pre_hook(functools.partial(counter.enter, index)))
        stack.enter_context(block.register_forward_hook(functools.partial(counter.enter, None)))
    return counter.nbytes


@dataclass
class _Forward:
    """One forward of an elastic module."""

    thresholds: list[float]  # of the checkpointed blocks, which come first
    reported: collections.Counter
    weights: list[int]

    def dropped(self, peak_bytes: int) -> Iterator[tuple[float, int]]:
        # A block that checkpoints itself reports nothing. The peak held all unwrapped blocks, and any one replayed.
        held = max(sum(self.weights[len(self.thresholds) :]), *self.weights, 1)
        for index, ratio in enumerate(self.thresholds):
            known = index in self.reported
            yield ratio, self.reported[index] if known else peak_bytes * self.weights[index] // held


class RecordedStep:
    """What happens inside one `record()`: a `SurroundedStep`, the batch's size and ratio, and each forward's blocks."""

    def __init__(self, device: torch.device, grain_bytes: int) -> None:
        self.device, self.live = device, SurroundedStep(device, grain_bytes=grain_bytes)
        self.size: float | None = None
        self.ratio = 0.0
        self.exact_ratio = 0.0
        self._forwards: list[_Forward] = []

    @contextmanager
    def forward(
        self, module: nn.Module, blocks: Sequence[nn.Module], thresholds: list[float], size: float
    ) -> Iterator[None]:
        """Around one forward of an elastic module, whose blocks are already set up."""
        if not self.live.meter.now:
            self.live.meter.mark()
        self.live.watch_gradients(module.parameters())
        reported: collections.Counter[int] = collections.Counter()

        def report(index: int, nbytes: int) -> None:
            reported[index] += nbytes

        ours = [
            (block, _Reporting(wrapper, functools.partial(report, index)))
            for index, block in enumerate(blocks[: len(thresholds)])
            if (wrapper := wrapper_of(block)) is not None
        ]
        with routing.attached(ours), ExitStack() as stack:
            weights = _weights_of(module, blocks, size, stack) if len(ours) < len(thresholds) else None
            yield
        if weights is not None and weights is not vars(module).get(_WEIGHTS, (0, None))[1]:
            vars(module)[_WEIGHTS] = size, weights
        # Without weights, a block that reported nothing (skipped, or compiled) counts as much as any other.
        self._forwards.append(_Forward(thresholds, reported, weights or [1] * len(blocks)))

    def watch_output(self, output: Any) -> None:
        tensors = memory.dense_tensors([getattr(output, "feats", output)])
        self.live.watch_backward([tensor for tensor in tensors if tensor.grad_fn is not None])

    def finish(self) -> tuple[int, tuple[tuple[float, int], ...]]:
        """The peak as if all gradients had been there from the start, and what the blocks dropped."""
        meter = self.live.meter
        meter.finish()
        freed = min(meter.levels[0], 0)  # before forward, as by `zero_grad`
        peak_bytes = max(0, meter.peaks[0], *(peak - freed for peak in meter.peaks[1:]))
        return peak_bytes, tuple(block for forward in self._forwards for block in forward.dropped(peak_bytes))
