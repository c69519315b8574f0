"""Measures one step for the elastic controller: its peak, and what each checkpointed block dropped."""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ckptwrap.engine.options import CallOptions
from ckptwrap.measure.meter import Meter, StorageMeter, meter_for
from ckptwrap.modules import routing
from ckptwrap.snapshot import memory
from ckptwrap.wrapper import Wrapper, wrapper_of

_WEIGHTS = "_ckptwrap_block_weights"
_WEIGH_AGAIN = 1.5  # blocks are weighed again at this many times the size, since attention's share grows with it


@dataclass(frozen=True)
class _Reporting:
    """A behaviour that runs `wrapper`, and reports the bytes that it drops."""

    wrapper: Wrapper
    report: Callable[[int], None]

    def call(self, module: nn.Module, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return self.wrapper.call(module, forward, args, kwargs)
        return self.wrapper.run(module, forward, args, kwargs, CallOptions(report_bytes=self.report))


@contextmanager
def _weighing(module: nn.Module, blocks: Sequence[nn.Module], size: float, device: torch.device) -> Iterator[None]:
    """Store on `module` the bytes that each block's forward allocates, unless they are known for a similar size."""
    weighed_at, weights = vars(module).get(_WEIGHTS, (0, []))
    if len(weights) == len(blocks) and size <= _WEIGH_AGAIN * weighed_at:
        yield
        return
    meter, accounts = StorageMeter(device, results_only=True), [Meter() for _ in blocks]
    meter.account = between_blocks = Meter()

    def count_for(account: Meter, *_: Any) -> None:
        meter.account = account

    with ExitStack() as hooks, meter.running():
        for block, account in zip(blocks, accounts):
            hooks.enter_context(block.register_forward_pre_hook(functools.partial(count_for, account)))
            hooks.enter_context(block.register_forward_hook(functools.partial(count_for, between_blocks)))
        yield
    vars(module)[_WEIGHTS] = size, [max(account.allocated_bytes, 1) for account in accounts]


@dataclass
class _Forward:
    """One forward of an elastic module."""

    thresholds: list[float]  # the least ratio that unwraps each checkpointed block; those blocks come first
    reported: collections.Counter
    weights: list[int]

    def dropped(self, peak_bytes: int) -> Iterator[tuple[float, int]]:
        # A block that checkpoints itself reports nothing. The peak held all unwrapped blocks, and any one replayed.
        held = max(sum(self.weights[len(self.thresholds) :]), *self.weights, 1)
        for index, ratio in enumerate(self.thresholds):
            known = index in self.reported
            yield ratio, self.reported[index] if known else peak_bytes * self.weights[index] // held


class RecordedStep:
    """What happens inside one `record()`: the batch's size and ratio, each forward's blocks, and the memory.

    Its meter runs until `close()`. A budget leaves out gradients, so those that the step allocates come off the meter,
    in lots of `grain_bytes`.
    """

    def __init__(self, device: torch.device, grain_bytes: int) -> None:
        self.device, self._meter = device, meter_for(device)
        self._meter.grain_bytes = grain_bytes
        self.ran_backward = False
        self._watched: set[int] = set()  # the ids of weights
        self._cleanup = ExitStack()
        self._cleanup.enter_context(self._meter.running())
        self.size: float | None = None
        self.ratio = 0.0
        self.exact_ratio = 0.0
        self._forwards: list[_Forward] = []

    @contextmanager
    def forward(
        self, module: nn.Module, blocks: Sequence[nn.Module], thresholds: list[float], size: float
    ) -> Iterator[None]:
        """Surround one forward of an elastic module, whose blocks are already set up."""
        if not self._meter.now:
            self._meter.mark()
        self._watch_gradients(module)
        reported: collections.Counter[int] = collections.Counter()

        def report(index: int, nbytes: int) -> None:
            reported[index] += nbytes

        ours = [
            (block, _Reporting(wrapper, functools.partial(report, index)))
            for index, block in enumerate(blocks[: len(thresholds)])
            if (wrapper := wrapper_of(block)) is not None
        ]
        is_weighed = len(ours) < len(thresholds)
        with routing.attached(ours), _weighing(module, blocks, size, self.device) if is_weighed else nullcontext():
            yield
        # Without weights, a block that reported nothing (skipped, or compiled) counts as much as any other.
        weights = vars(module)[_WEIGHTS][1] if is_weighed else [1] * len(blocks)
        self._forwards.append(_Forward(thresholds, reported, weights))

    def _watch_gradients(self, module: nn.Module) -> None:
        for weight in module.parameters():
            if weight.requires_grad and weight.is_leaf and id(weight) not in self._watched:
                self._watched.add(id(weight))
                pending = [memory.local_bytes(weight) if weight.grad is None else 0]
                hook = functools.partial(self._on_gradient, pending)
                self._cleanup.enter_context(weight.register_post_accumulate_grad_hook(hook))

    def _on_gradient(self, pending: list[int], weight: torch.Tensor) -> None:
        self.ran_backward = True  # the outputs may not have been found
        if pending and weight.grad is not None and not weight.grad.is_sparse:
            self._meter.exempt(weight.grad, pending.pop())

    def watch_output(self, output: Any) -> None:
        """Set `ran_backward` when a backward reaches this output of a forward."""
        for tensor in memory.dense_tensors([getattr(output, "feats", output)]):
            if tensor.grad_fn is not None:
                self._cleanup.enter_context(tensor.register_hook(lambda _: setattr(self, "ran_backward", True)))

    def close(self) -> None:
        self._cleanup.close()

    def finish(self) -> tuple[int, tuple[tuple[float, int], ...]]:
        """Return the peak as if all gradients had been there from the start, and what the blocks dropped."""
        meter = self._meter
        meter.finish()
        freed = min(meter.levels[0], 0)  # before forward, as by `zero_grad`
        peak_bytes = max(0, meter.peaks[0], *(peak - freed for peak in meter.peaks[1:]))
        return peak_bytes, tuple(block for forward in self._forwards for block in forward.dropped(peak_bytes))
