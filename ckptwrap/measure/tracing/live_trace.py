"""Traces a step of the user's own loop, whose backward is called from code that we do not surround."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ckptwrap import _compat
from ckptwrap.measure.graph import nodes_behind
from ckptwrap.measure.live import LiveStep, leaves_in
from ckptwrap.measure.trace import Trace
from ckptwrap.measure.tracing.tracer import Tracer

# A loss outside the model cannot be watched. A cross-entropy holds this many fp32 copies of the outputs at once.
_LOSS_COPIES = 3


class LiveTrace:
    """A `Tracer` on a `LiveStep`. `done` gets the trace when backward ends. If none comes, call `close()`."""

    def __init__(self, model: nn.Module, device: torch.device, done: Callable[[Trace], None]) -> None:
        self._step = LiveStep(device, on_end=self._finish)
        self.tracer = Tracer(model, self._step.meter, device)
        self._done, self._loss_bytes = done, 0
        # Under FSDP, what backward accumulates into is a temporary.
        self._weights = [] if _compat.has_sharding(model) else list(model.parameters())

    def forward(self, call: Callable[[], Any]) -> Any:
        try:
            with self._step.meter.running(), self.tracer.forward(is_real=True):
                result = call()
        except BaseException:
            self.close()
            raise
        outputs = [tensor for tensor in leaves_in(result) if isinstance(tensor, Tensor) and tensor.grad_fn is not None]
        in_losses = nodes_behind([tensor for tensor in outputs if tensor.numel() == 1])
        largest = max(outputs, key=Tensor.numel, default=None)
        # An auxiliary loss beside the logits does not mean that the main one is inside the model.
        if largest is not None and largest.grad_fn not in in_losses:
            self._loss_bytes = _LOSS_COPIES * 4 * largest.numel()
        self._step.watch_backward(outputs, self._weights)
        return result

    def _finish(self) -> None:
        if self.tracer.is_open:
            trace = self.tracer.finish()
            start = trace.backward_start
            trace.peaks[start] = max(trace.peaks[start], trace.levels[start - 1] + self._loss_bytes)
            self.close()
            self._done(trace)

    def close(self) -> None:
        self.tracer.is_open = False
        self._step.close()
