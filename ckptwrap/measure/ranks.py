"""The ranks that share a model plan as one. Each decides from the same gathered figures, so none waits in vain."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from ckptwrap import _compat
from ckptwrap.errors import CheckpointError

T = TypeVar("T")


class Ranks:
    """The processes that plan one model together.

    Without DDP, FSDP or weights on a mesh it is this process alone: pipeline stages plan separately.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._device = device
        wrappers = [group for module in model.modules() if (group := _compat.data_parallel_group(module)) is not None]
        self.wrapper_group = max(wrappers, key=dist.get_world_size, default=None)
        self._mesh_groups = _compat.mesh_groups(model)[::-1]

    @property
    def _groups(self) -> list[Any]:
        return self._mesh_groups + ([] if self.wrapper_group is None else [self.wrapper_group])

    @property
    def index(self) -> int:
        """This rank's place in what `gather` returns."""
        index = 0
        for group in self._groups[::-1]:
            index = index * dist.get_world_size(group) + dist.get_rank(group)
        return index

    @property
    def is_first(self) -> bool:
        return self.index == 0

    def gather(self, value: T) -> list[T]:
        values = [value]
        for group in self._groups:
            parts: list[Any] = [None] * dist.get_world_size(group)
            with torch.accelerator.device_index(self._device.index):  # NCCL goes by the current device
                dist.all_gather_object(parts, values, group=group)
            values = [item for part in parts for item in part]
        return values

    def in_step(self, work: Callable[[], T]) -> T:
        """Run `work`, and return its result once every rank has finished. If it raises on one rank, all raise."""
        try:
            result = work()
        except Exception as error:
            self.gather(f"{type(error).__name__}: {error}")
            raise
        for rank, failure in enumerate(self.gather("")):
            if failure:
                raise CheckpointError(f"planning failed on rank {rank} with {failure}")
        return result
