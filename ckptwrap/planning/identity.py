"""A fingerprint of a model that is the same with and without DDP, FSDP or torch.compile around it."""

import collections
import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ckptwrap import _compat
from ckptwrap.modules.blocks import named_parts

_WEIGHTS, _COMPUTE = "unquantised weights in", "bnb_4bit_compute_dtype"
_REMEDIES = {
    _WEIGHTS: "Load it in that dtype, or estimate again with the one that it has. If peft's "
    "prepare_model_for_kbit_training has cast it, estimate with --prepare-kbit",
    _COMPUTE: "Set that in BitsAndBytesConfig",
}


@dataclass(frozen=True)
class Identity:
    """What a plan remembers of its model, so that it can refuse a different model."""

    name: str
    structure: str  # a digest of the modules' names and classes
    shapes: str | None  # a digest of the parameters' shapes, or None if FSDP may have flattened them
    # How the model was loaded and adapted. Only a dry run's plan has traits, since other code makes the real model.
    traits: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, model: nn.Module, *, with_traits: bool = False) -> "Identity":
        parts = named_parts(model)
        classes = [(name, type(part).__name__.removeprefix("FSDP")) for name, part in parts.items()]
        shapes = None
        if not any(_compat.is_fsdp_wrapper(type(module)) for module in model.modules()):
            shapes = _digest([[tuple(weight.shape) for weight in part.parameters(False)] for part in parts.values()])
        return cls(classes[0][1], _digest(classes), shapes, (*_traits(parts).items(),) if with_traits else ())

    def difference(self, other: "Identity") -> str | None:
        """Say why a plan for this model does not suit the other, or return None if it does."""
        own, others = dict(self.traits), dict(other.traits)
        changed = {
            name: f"the plan is for {name} {value}, and the model has {others[name]}"
            for name, value in own.items()
            if others.get(name, value) != value
        }
        details = "".join(f"; {text}" for name, text in changed.items() if name not in _REMEDIES)
        details += ". Make the two agree, or estimate again" * bool(details)
        if self.structure != other.structure:
            return f"its modules differ in number, name or class{details}"
        if None not in (self.shapes, other.shapes) and self.shapes != other.shapes:
            return f"its parameters have other shapes{details}"
        for name, remedy in _REMEDIES.items():
            if name in changed and _width(others[name]) > _width(own[name]):
                return f"{changed[name]}, which takes more memory. {remedy}"
        return None


def _digest(description: list) -> str:
    return hashlib.sha256(repr(description).encode()).hexdigest()[:16]


def _width(dtype_name: str) -> int:
    return getattr(getattr(torch, dtype_name, None), "itemsize", 0)


def _listed(values: Iterable[Any]) -> str:
    return ",".join(sorted({*map(str, values)})) or "none"


def _traits(parts: dict[str, Any]) -> dict[str, str]:
    """Describe the model's quantisation, adapters and dtypes, in the words that an error message uses."""
    adapters = {name: part for name, part in parts.items() if isinstance(vars(part).get("r"), dict)}
    packed = [part for part in parts.values() if type(part).__module__.startswith("bitsandbytes.")]
    dropouts = (part for name, part in parts.items() if ".lora_dropout." in name)
    traits = {
        "quantised layers of class": _listed(type(part).__name__ for part in packed),
        "LoRA of rank": _listed(rank for part in adapters.values() for rank in part.r.values()),
        "target_modules": _listed(name.rpartition(".")[2] for name in adapters),
        "lora_dropout": _listed("above 0" if isinstance(part, nn.Dropout) else "0" for part in dropouts),
    }
    counts = collections.Counter[torch.dtype]()
    for name, part in parts.items():
        for weight in part.parameters(False) if ".lora_" not in name and part not in packed else ():
            counts[weight.dtype] += weight.numel() * weight.is_floating_point()
    computing = collections.Counter(getattr(part, "compute_dtype", None) for part in packed)
    for trait, counter in ((_WEIGHTS, counts), (_COMPUTE, computing)):
        for dtype, _ in counter.most_common(1):
            traits |= {trait: str(dtype).removeprefix("torch.")} if dtype is not None else {}
    return traits
