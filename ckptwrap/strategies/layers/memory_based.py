"""MEMORY_BASED without a sample input: the first training step is the measurement."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ckptwrap import contexts
from ckptwrap.snapshot import memory
from ckptwrap.wrapper import Checkpointing, stands_aside, wrap


@dataclass
class Ledger:
    """What each unit of one model holds for backward. Pickled models hold it."""

    held_bytes: list[int]
    chosen: frozenset[int] | None = None

    def close(self) -> frozenset[int]:
        """Choose the √n largest. Of equals the earlier wins, since its activations would wait longest."""
        if self.chosen is None:
            ranked = sorted(range(len(self.held_bytes)), key=lambda unit: -self.held_bytes[unit])
            self.chosen = frozenset(ranked[: math.isqrt(len(ranked))])
        return self.chosen


@dataclass(frozen=True)
class Measuring:
    """Checkpoints and measures until the first replay. The next call puts `how`, or nothing, in its place."""

    ledger: Ledger
    units: tuple[int, ...]  # several for a shared module
    how: Checkpointing

    def call(self, module: nn.Module, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        # Inside another region, that one's replay must find the wrappers that its forward found.
        if torch.compiler.is_compiling() or contexts.is_checkpointing() or stands_aside():
            return self.how.call(module, forward, args, kwargs)
        if self.ledger.chosen is not None:
            how = None if self.ledger.chosen.isdisjoint(self.units) else self.how
            wrap(module, how)
            return forward(module, *args, **kwargs) if how is None else how.call(module, forward, args, kwargs)
        if not (module.training and torch.is_grad_enabled()):
            return forward(module, *args, **kwargs)

        def watched(*args: Any, **kwargs: Any) -> Any:
            if contexts.is_recomputing():
                self.ledger.close()
            return forward(*args, **kwargs)

        if self.how.chain > 1:  # the caller still holds this input, so the region will not report it
            self._add(sum(memory.size_of(tensor) for tensor in memory.dense_tensors(args) if tensor.grad_fn))
        return self.how.run(module, watched, args, kwargs, report_bytes=self._add)

    def _add(self, nbytes: int) -> None:
        for unit in self.units:
            self.ledger.held_bytes[unit] += nbytes // len(self.units)


def measuring(units: list[dict[nn.Module, Checkpointing]], ledger: Ledger) -> dict[nn.Module, Measuring]:
    behaviours: dict[nn.Module, Measuring] = {}
    for index, unit in enumerate(units):
        for module, how in unit.items():
            earlier = behaviours[module].units if module in behaviours else ()
            behaviours[module] = Measuring(ledger, (*earlier, index), how)
    return behaviours
