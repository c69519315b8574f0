"""Measures a step that the caller surrounds, as the elastic controller's `record()` does."""

import functools
from collections.abc import Iterable
from contextlib import ExitStack

import torch
from torch import Tensor

from ckptwrap.measure.meter import meter_for
from ckptwrap.snapshot.memory import local_bytes


class SurroundedStep:
    """A meter that runs until `close()`, and the hooks that follow backward meanwhile.

    A budget leaves out gradients, so those that the step allocates come off the meter, in lots of `grain_bytes`.
    """

    def __init__(self, device: torch.device, grain_bytes: int = 0) -> None:
        self.meter = meter_for(device)
        self.meter.grain_bytes = grain_bytes
        self.ran_backward = False
        self._watched: set[int] = set()
        self._cleanup = ExitStack()
        self._cleanup.enter_context(self.meter.running())

    def watch_gradients(self, weights: Iterable[Tensor]) -> None:
        for weight in weights:
            if weight.requires_grad and weight.is_leaf and id(weight) not in self._watched:
                self._watched.add(id(weight))
                pending = [local_bytes(weight) if weight.grad is None else 0]
                hook = functools.partial(self._on_gradient, pending)
                self._cleanup.enter_context(weight.register_post_accumulate_grad_hook(hook))

    def watch_backward(self, outputs: list[Tensor]) -> None:
        for output in outputs:
            self._cleanup.enter_context(output.register_hook(self._note_backward))

    def close(self) -> None:
        self._cleanup.close()

    def _note_backward(self, *_: object) -> None:
        self.ran_backward = True

    def _on_gradient(self, pending: list[int], weight: Tensor) -> None:
        self.ran_backward = True  # the outputs may not have been found
        if pending and weight.grad is not None and not weight.grad.is_sparse:
            self.meter.exempt(weight.grad, pending.pop())
