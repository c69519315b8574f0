"""Traces a step of the user's own loop, whose backward is called from code that we do not surround."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ckptwrap import _compat
from ckptwrap.measure.meter import meter_for
from ckptwrap.measure.sandbox import nodes_behind
from ckptwrap.measure.trace import Trace
from ckptwrap.measure.tracing.tracer import Tracer

# A loss outside the model cannot be watched. A cross-entropy holds this many fp32 copies of the outputs at once.
_LOSS_COPIES = 3

# Under any dispatch mode these take another route, with other rounding.
_MODE_SENSITIVE = ("ProdBackward", "CumprodBackward")


class LiveTrace:
    """`done` gets the trace when backward ends. If none comes, `close()` removes the hooks."""

    def __init__(self, model: nn.Module, device: torch.device, done: Callable[[Trace], None]) -> None:
        self._meter = meter_for(device, in_pieces=True, repeatable=True)
        self.tracer = Tracer(model, self._meter, device)
        self._done: Callable[[Trace], None] | None = done
        self._hooks: list[Any] = []
        self._running = ExitStack()
        self._loss_bytes = 0
        self._has_started = False
        # Under FSDP, what backward accumulates into is a temporary.
        self._keeps_gradients = not any(_compat.is_sharding(type(module)) for module in model.modules())

    def forward(self, call: Callable[[], Any]) -> Any:
        try:
            with self._meter.running(), self.tracer.forward(is_real=True):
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
        for node in nodes_behind(outputs):
            self._watch(node)
        return result

    def _watch(self, node: Any) -> None:
        leaf = getattr(node, "variable", None)
        if leaf is None and not node.name().startswith(_MODE_SENSITIVE):
            self._hooks += [node.register_prehook(self._before), node.register_hook(self._after)]
        elif leaf is not None and leaf.grad is None and self._keeps_gradients:
            self._hooks.append(node.register_hook(lambda *_: self._meter.exempt(leaf.grad)))

    def _before(self, gradients: tuple) -> None:
        if not self._has_started:
            self._has_started = True
            _compat.after_backward(self._finish)
        self._meter.notice(gradients)
        self._running.enter_context(self._meter.running())

    def _after(self, *_: object) -> None:
        self._running.close()

    def _finish(self) -> None:
        done = self._done
        if done is not None:
            trace = self.tracer.finish()
            start = trace.backward_start
            trace.peaks[start] = max(trace.peaks[start], trace.levels[start - 1] + self._loss_bytes)
            self.close()
            done(trace)

    def close(self) -> None:
        self._done, self.tracer.is_open = None, False
        while self._hooks:
            self._hooks.pop().remove()


def leaves_in(value: Any, depth: int = 4) -> Iterator[Any]:
    """What a batch or a model's output holds, through mappings, sequences and plain objects."""
    parts: Iterable | None = None
    if isinstance(value, Mapping):
        parts = value.values()
    elif isinstance(value, (list, tuple)):
        parts = value
    elif hasattr(value, "__dict__") and not isinstance(value, (Tensor, nn.Module, type)):
        parts = vars(value).values()
    if parts is None:
        yield value
    elif depth:
        for part in parts:
            yield from leaves_in(part, depth - 1)
