"""What a budget means: the step's peak above parameters and gradients."""

import math
import numbers
import os
import warnings
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ckptwrap import _compat, devices
from ckptwrap._pickling import pickled_as
from ckptwrap.measure.sandbox import is_distributed
from ckptwrap.planning import allocator
from ckptwrap.planning.sizes import format_bytes, parse_bytes
from ckptwrap.planning.updates import OptimizerBytes, adam_bytes, optimizer_bytes
from ckptwrap.snapshot.memory import local_bytes

Budget = int | float | str

# NCCL allocates outside torch, and only when a collective first needs it. This is an allowance, not a measurement.
COMMUNICATOR_BYTES = 2**29
# An update shares the step's room, as long as the loop holds on to nothing. So it costs at most this share.
_MOST_FOR_THE_UPDATE = 0.5


@pickled_as("budget")
@dataclass(frozen=True)
class Limit:
    """A parsed budget: bytes, or a share of the unwrapped peak, or with neither, whatever is free."""

    nbytes: int | None = None
    share: float | None = None

    @property
    def is_auto(self) -> bool:
        return self.nbytes is None and self.share is None

    def in_bytes(
        self, model: nn.Module, device: torch.device, optimizer: Any, *, assume_adam: bool = False
    ) -> int | None:
        """Return the budget in bytes, or None for a share. Warns if the device cannot hold it, or an update."""
        if self.share is not None:
            return None
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        own = OptimizerBytes(0, 0) if optimizer is None else optimizer_bytes(optimizer)
        if optimizer is None and assume_adam and self.is_auto:
            own = adam_bytes(trained)
        pending = own.state + sum(local_bytes(weight) for weight in trained if weight.grad is None)
        room = free_bytes(device) - pending
        if self.nbytes is None:
            room = _usable_bytes(model, device, room, pending)
        elif self.nbytes > room:
            warnings.warn(
                f"a budget of {format_bytes(self.nbytes)} is more than the {format_bytes(max(room, 0))} that {device} "
                "has left. A budget covers the step's peak above parameters, gradients and optimizer state, not the "
                "total. budget='auto' takes what is free.",
                stacklevel=3,
            )
        if own.update > max(room, 0):
            whose = "torch's default Adam, which is assumed," if optimizer is None else type(optimizer).__name__
            warnings.warn(
                f"an update of {whose} takes {format_bytes(own.update)} of temporaries, and {device} has only "
                f"{format_bytes(max(room, 0))} left. No plan can help with that. Give the optimizer fused=True or use "
                "an 8-bit one, and name it with optimizer=.",
                stacklevel=3,
            )
        return self.nbytes or max(room - min(own.update, int(_MOST_FOR_THE_UPDATE * room)), 0)


def _usable_bytes(model: nn.Module, device: torch.device, free: int, pending: int) -> int:
    """Return the highest peak that fits in `free` bytes. The `pending` bytes, not yet allocated, are already off."""
    is_gpu = device.type != "cpu"
    if not is_gpu:  # this host's other ranks count on the same memory
        free = (free + pending) // max(int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1) - pending
    held = pending + (torch.accelerator.memory_allocated(device) if is_gpu else 0)
    headroom = allocator.headroom(is_gpu=is_gpu, is_expandable=allocator.segments_are_on(device))
    return headroom.usable_bytes(free - collective_bytes(model, device), held)


def collective_bytes(model: nn.Module, device: torch.device) -> int:
    """Estimate the buffers that a job of several processes has yet to allocate. FSDP's are in a step's peak."""
    ranks = dist.get_world_size() if is_distributed() else int(os.environ.get("WORLD_SIZE", 1))
    if ranks <= 1:
        return 0
    groups = _compat.mesh_groups(model)
    nbytes = 0 if device.type == "cpu" else COMMUNICATOR_BYTES * max(len(groups), 1)
    is_wrapped = any(_compat.data_parallel_group(module) is not None for module in model.modules())
    if not (groups or is_wrapped or _compat.active_ddp() is not None):  # DDP's buckets will hold the gradients again
        nbytes += sum(local_bytes(weight) for weight in model.parameters() if weight.requires_grad)
    return nbytes


def parse_budget(budget: Any) -> Limit:
    value = budget
    if isinstance(budget, str):
        if budget.strip().lower() == "auto":
            return Limit()
        value = parse_bytes(budget)
        if value is not None and value <= 1:
            value = None
    elif isinstance(budget, numbers.Real) and not isinstance(budget, numbers.Integral) and 0 < float(budget) <= 1:
        return Limit(share=float(budget))
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
    # 1.5 is more likely gigabytes or a share than bytes.
    if not is_number or value < 1 or (value < 1024 and isinstance(budget, float)):
        raise ValueError(
            f"budget must be bytes (6_000_000_000 or 6e9), a size ('6GiB', '500 MB'), a float in (0, 1] as a share of "
            f"the unwrapped peak, or 'auto'; got {budget!r}."
        )
    return Limit(nbytes=int(value))


def free_bytes(device: torch.device) -> int:
    """Return the bytes that this process can still allocate on the device, counting its allocator's cache."""
    return devices.of(device).free_bytes()


def resident_bytes(model: nn.Module) -> int:
    """Return the bytes of the model's parameters, their gradients, and its buffers."""
    weights = sum(local_bytes(weight) * (1 + weight.requires_grad) for weight in model.parameters())
    return weights + sum(map(local_bytes, model.buffers()))


def check_optimizer(optimizer: object) -> None:
    if optimizer is not None and not hasattr(optimizer, "param_groups"):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}.")
