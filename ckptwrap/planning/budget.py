"""What a budget means: the step's peak above parameters and gradients."""

import collections
import copy
import math
import numbers
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from ckptwrap import _compat
from ckptwrap._pickling import pickled_as
from ckptwrap.planning.sizes import format_bytes, parse_bytes
from ckptwrap.snapshot.memory import local_bytes

Budget = int | float | str

_ADAM_MOMENTS = 2
USABLE_SHARE = 0.9  # of free memory; allocators round and fragment
_CGROUP_FILES = (
    ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory.current", "/sys/fs/cgroup/memory.stat"),
    tuple(f"/sys/fs/cgroup/memory/memory.{name}" for name in ("limit_in_bytes", "usage_in_bytes", "stat")),
)


@pickled_as("budget")
@dataclass(frozen=True)
class Limit:
    """A parsed budget: bytes, or a share of the unwrapped peak, or with neither, whatever is free."""

    nbytes: int | None = None
    share: float | None = None

    def in_bytes(
        self, model: nn.Module, device: torch.device, optimizer: Any, *, assume_adam: bool = False
    ) -> int | None:
        """None for a share. Warns about a budget that the device cannot hold."""
        if self.share is not None:
            return None
        room = free_bytes(device) - pending_bytes(model, optimizer)
        if self.nbytes is None:
            if assume_adam and optimizer is None:
                room -= _ADAM_MOMENTS * sum(local_bytes(p) for p in model.parameters() if p.requires_grad)
            return max(int(room * USABLE_SHARE), 0)
        if self.nbytes > room:
            warnings.warn(
                f"a budget of {format_bytes(self.nbytes)} is more than the {format_bytes(max(room, 0))} that {device} "
                "has left. A budget covers the step's peak above parameters, gradients and optimizer state, not the "
                "total. budget='auto' takes what is free.",
                stacklevel=3,
            )
        return self.nbytes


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


def process_share(device: torch.device) -> float:
    """The share of a GPU's total memory that `set_per_process_memory_fraction` lets this process reserve."""
    read = getattr(torch.get_device_module(device), "get_per_process_memory_fraction", None)
    return 1.0 if read is None else min(read(device.index), 1.0)


def free_bytes(device: torch.device) -> int:
    if device.type != "cpu":
        if not hasattr(torch.get_device_module(device), "mem_get_info"):
            return psutil.virtual_memory().available  # such a device shares the host's memory
        cached = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
        return torch.get_device_module(device).mem_get_info(device)[0] + cached
    return min([psutil.virtual_memory().available, *_container_room()])


def _container_room() -> list[int]:
    rooms = []
    for files in _CGROUP_FILES:
        try:
            limit, usage, stat = (Path(name).read_text() for name in files)
            counts = dict(line.split() for line in stat.splitlines())
            reclaimable = int(counts.get("total_inactive_file", counts.get("inactive_file", 0)))
            rooms.append(int(limit) - int(usage) + reclaimable)
        except (OSError, ValueError):  # no such hierarchy, or a limit of "max"
            continue
    return rooms


def resident_bytes(model: nn.Module) -> int:
    """Parameters, their gradients, and buffers."""
    weights = sum(local_bytes(weight) * (1 + weight.requires_grad) for weight in model.parameters())
    return weights + sum(map(local_bytes, model.buffers()))


def pending_bytes(model: nn.Module, optimizer: Any) -> int:
    """Gradients and optimizer state that training has yet to allocate."""
    total = sum(local_bytes(p) for p in model.parameters() if p.requires_grad and p.grad is None)
    optimizer = getattr(optimizer, "optimizer", optimizer)  # accelerate wraps it
    for group in optimizer.param_groups if optimizer is not None else ():
        waiting = [p for p in group["params"] if p.requires_grad and not optimizer.state.get(p)]
        if waiting:
            total += int(_state_per_byte(optimizer, group, waiting[0]) * sum(map(local_bytes, waiting)))
    return total


def _state_per_byte(optimizer: torch.optim.Optimizer, group: dict[str, Any], like: Tensor) -> float:
    """Found by one step of a copy of the optimizer on a stand-in weight."""
    weight = nn.Parameter(torch.ones(128, 128, dtype=like.dtype, device=like.device))
    weight.grad = torch.ones_like(weight)
    try:
        probe: Any = copy.copy(optimizer)
        probe.state, probe.param_groups = collections.defaultdict(dict), [{**group, "params": [weight]}]
        type(optimizer).step(probe)
    except Exception:  # it needs a closure or more of its own state
        return _ADAM_MOMENTS
    return sum(t.nbytes for t in _compat.tree_leaves(probe.state[weight]) if isinstance(t, Tensor)) / weight.nbytes


def check_optimizer(optimizer: object) -> None:
    if optimizer is not None and not hasattr(optimizer, "param_groups"):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}.")
