"""Traces a step of the user's own loop, whose backward is called from code that we do not surround."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ckptwrap import _compat
from ckptwrap.planning.meter import meter_for
from ckptwrap.planning.trace import Trace
from ckptwrap.planning.tracing import Tracer

# A loss outside the model cannot be watched. A cross-entropy holds this many fp32 copies of the outputs at once.
_LOSS_COPIES = 3

# Under any dispatch mode these take another route, with other rounding.
_MODE_SENSITIVE = ("ProdBackward", "CumprodBackward")


class LiveTrace:
    """`done` gets the trace when backward ends. If none comes, `close()` removes the hooks."""

    def __init__(self, model: nn.Module, device: torch.device, done: Callable[[Trace], None]) -> None:
        self._meter = meter_for(device, in_pieces=True)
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
            with self._meter.running(), self.tracer.forward():
                result = call()
        except BaseException:
            self.close()
            raise
        outputs = [tensor for tensor in _tensors_in(result) if tensor.grad_fn is not None]
        if not any(tensor.numel() == 1 for tensor in outputs):
            self._loss_bytes = _LOSS_COPIES * 4 * max((tensor.numel() for tensor in outputs), default=0)
        seen, pending = set(), [tensor.grad_fn for tensor in outputs]
        while pending:
            if (node := pending.pop()) is not None and node not in seen:
                seen.add(node)
                pending += [following for following, _ in node.next_functions]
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


def _tensors_in(result: Any) -> list[Tensor]:
    leaves = _compat.tree_leaves(result)
    nested = [
        value for leaf in leaves if not isinstance(leaf, Tensor) for value in getattr(leaf, "__dict__", {}).values()
    ]
    return [leaf for leaf in (*leaves, *nested) if isinstance(leaf, Tensor)]
