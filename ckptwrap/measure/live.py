"""Measures a step of the user's own loop while it runs. For `autofit` and the elastic controller."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ckptwrap import _compat
from ckptwrap.measure.graph import nodes_behind
from ckptwrap.measure.meter import meter_for
from ckptwrap.snapshot.memory import local_bytes

# Under any dispatch mode these take another route, with other rounding.
_MODE_SENSITIVE = ("ProdBackward", "CumprodBackward")


class LiveStep:
    """The meter of one real step, and the hooks that follow its backward. `close()` removes them.

    A budget leaves out gradients, so those that the step allocates come off the meter, in lots of `grain_bytes`.

    Without `on_end`, the caller surrounds the step, and the meter runs from now until `close()`. With it, the caller
    runs the meter around forward. Hooks then run it around each node of backward, and call `on_end` after the last.
    """

    def __init__(self, device: torch.device, *, on_end: Callable[[], None] | None = None, grain_bytes: int = 0) -> None:
        self.meter = meter_for(device, in_pieces=on_end is not None, repeatable=on_end is not None)
        self.meter.grain_bytes = grain_bytes
        self.ran_backward = False
        self._on_end = on_end
        self._watched: set[int] = set()
        self._waiting: list[Tensor] = []
        self._cleanup, self._in_node = ExitStack(), ExitStack()
        if on_end is None:
            self._cleanup.enter_context(self.meter.running())

    def watch_gradients(self, weights: Iterable[Tensor]) -> None:
        for weight in weights:
            if weight.requires_grad and weight.is_leaf and id(weight) not in self._watched:
                self._watched.add(id(weight))
                pending = [local_bytes(weight) if weight.grad is None else 0]
                hook = functools.partial(self._on_gradient, pending)
                self._cleanup.enter_context(weight.register_post_accumulate_grad_hook(hook))

    def watch_backward(self, outputs: list[Tensor], weights: Iterable[Tensor] = ()) -> None:
        """Follow the backward of these outputs of a forward. `weights` are watched once that begins, if it does."""
        self._waiting += weights
        if self._on_end is None:
            for output in outputs:
                self._cleanup.enter_context(output.register_hook(self._note_backward))
            return
        for node in nodes_behind(outputs):
            if not (hasattr(node, "variable") or node.name().startswith(_MODE_SENSITIVE)):
                self._cleanup.enter_context(node.register_prehook(self._before_node))
                self._cleanup.enter_context(node.register_hook(lambda *_: self._in_node.close()))

    def close(self) -> None:
        self._cleanup.close()

    def _note_backward(self, *_: object) -> None:
        if not self.ran_backward:
            self.ran_backward = True
            self.watch_gradients(self._waiting)
            if self._on_end is not None:
                _compat.after_backward(self._on_end)

    def _before_node(self, gradients: tuple) -> None:
        self._note_backward()
        self.meter.notice(gradients)
        self._in_node.enter_context(self.meter.running())

    def _on_gradient(self, pending: list[int], weight: Tensor) -> None:
        if self._on_end is None:  # the outputs may not have been found
            self._note_backward()
        if pending and weight.grad is not None and not weight.grad.is_sparse:
            self.meter.exempt(weight.grad, pending.pop())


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
