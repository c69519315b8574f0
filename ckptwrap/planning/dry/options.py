"""The options of `estimate`, checked, and the device that they name."""

import numbers
import os
from dataclasses import dataclass
from typing import Any

import torch

from ckptwrap import offload as offloading
from ckptwrap.measure.dry import gpus
from ckptwrap.measure.dry.hardware import Hardware
from ckptwrap.modules.blocks import Selector
from ckptwrap.planning.budget import Budget, free_bytes, parse_budget
from ckptwrap.planning.dry.adapters import QUANTIZERS
from ckptwrap.planning.dry.resident import OPTIMIZERS
from ckptwrap.planning.model import costs
from ckptwrap.planning.sizes import parse_bytes

# The driver's own, CUDA's context and cuBLAS's workspaces. A small card's are smaller.
_CONTEXT_BYTES, _MOST_CONTEXT_SHARE = 2**30, 0.0625


@dataclass(frozen=True)
class EstimateOptions:
    """As `estimate` takes them."""

    budget: Budget = "auto"
    optimizer: str = "adamw"
    shards: int = 1
    lora: int | None = None
    quantize: str | None = None
    blocks: Selector | None = None
    minimize: str = "time"
    offload: str | os.PathLike | None = None
    exact: bool = True

    def __post_init__(self) -> None:
        parse_budget(self.budget)
        costs.objective_named(self.minimize)
        offloading.resolve_tier(self.offload)
        _check_choice("optimizer", self.optimizer, (*OPTIMIZERS,))
        _check_count("shards", self.shards)
        if self.quantize is not None:
            _check_choice("quantize", self.quantize, QUANTIZERS)
        if self.lora is not None:
            _check_count("lora", self.lora)


def _check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        given = repr(value) if isinstance(value, str) else type(value).__name__
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {given}.")


def _check_count(name: str, value: Any) -> None:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or value < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}.")


@dataclass(frozen=True)
class Device:
    """What an estimate is for. `context_bytes` of its memory are never torch's to use."""

    name: str
    hardware: Hardware
    memory_bytes: int
    context_bytes: int = 0

    @classmethod
    def of_the_cpu(cls) -> "Device":
        return cls("this machine", Hardware(None), free_bytes(torch.device("cpu")))

    @classmethod
    def named(cls, gpu: str | None) -> "Device":
        """None is this machine: its GPU if it has one, or else the memory that is free."""
        if gpu is None:
            if (card := gpus.installed()) is None:
                return cls.of_the_cpu()
        elif not isinstance(gpu, str):
            raise TypeError(f"gpu must be a name such as 'H100' or a size such as '24GiB', not {gpu!r}.")
        elif gpu.strip()[-1:] in ("b", "B") and 1 <= (size := parse_bytes(gpu) or 0) < 2**60:
            card = gpus.of_size(f"a GPU of {gpu.strip()}", int(size))
        else:
            card = gpus.named(gpu)
        context = min(_CONTEXT_BYTES, int(_MOST_CONTEXT_SHARE * card.memory_bytes))
        return cls(card.name, Hardware(card), card.memory_bytes, context)
