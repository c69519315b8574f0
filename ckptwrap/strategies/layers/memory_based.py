"""Measures what each group of layers holds for backward, so that MEMORY_BASED can wrap the largest groups."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ckptwrap import contexts
from ckptwrap._pickling import pickled_as
from ckptwrap.engine.options import CallOptions
from ckptwrap.snapshot import memory
from ckptwrap.wrapper import Wrapper, must_run_unwrapped, wrap


@pickled_as("group sizes")
@dataclass
class GroupSizes:
    """The bytes that each group of a model's layers holds for backward, and the groups chosen by that."""

    held_bytes: list[int]
    chosen: frozenset[int] | None = None

    def close(self) -> frozenset[int]:
        """Choose the √n largest groups. Of two equal groups the earlier wins, since its activations wait longer."""
        if self.chosen is None:
            ranked = sorted(range(len(self.held_bytes)), key=lambda group: -self.held_bytes[group])
            self.chosen = frozenset(ranked[: math.isqrt(len(ranked))])
        return self.chosen


@pickled_as("measuring wrapper")
@dataclass(frozen=True)
class MeasuringWrapper:
    """A behaviour that checkpoints and measures until the first replay, and then gives way to `wrapper` or none."""

    sizes: GroupSizes
    groups: tuple[int, ...]  # several for a shared module
    wrapper: Wrapper

    def call(self, module: nn.Module, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        # The replay of an enclosing region must find the wrappers that its forward found.
        if torch.compiler.is_compiling() or contexts.is_checkpointing() or must_run_unwrapped():
            return self.wrapper.call(module, forward, args, kwargs)
        if self.sizes.chosen is not None:
            wrapper = None if self.sizes.chosen.isdisjoint(self.groups) else self.wrapper
            wrap(module, wrapper)
            return forward(module, *args, **kwargs) if wrapper is None else wrapper.call(module, forward, args, kwargs)
        if not (module.training and torch.is_grad_enabled()):
            return forward(module, *args, **kwargs)

        def watched(*args: Any, **kwargs: Any) -> Any:
            if contexts.is_recomputing():
                self.sizes.close()
            return forward(*args, **kwargs)

        if self.wrapper.strategy.chain > 1:  # the caller still holds this input, so the region will not report it
            self._add(sum(memory.size_of(tensor) for tensor in memory.dense_tensors(args) if tensor.grad_fn))
        return self.wrapper.run(module, watched, args, kwargs, CallOptions(report_bytes=self._add))

    def _add(self, nbytes: int) -> None:
        for group in self.groups:
            self.sizes.held_bytes[group] += nbytes // len(self.groups)


def measuring(groups: list[dict[nn.Module, Wrapper]], sizes: GroupSizes) -> dict[nn.Module, MeasuringWrapper]:
    behaviours: dict[nn.Module, MeasuringWrapper] = {}
    for index, group in enumerate(groups):
        for module, wrapper in group.items():
            earlier = behaviours[module].groups if module in behaviours else ()
            behaviours[module] = MeasuringWrapper(sizes, (*earlier, index), wrapper)
    return behaviours
