"""A fingerprint of a model that is the same with and without DDP, FSDP or torch.compile around it."""

import hashlib
from dataclasses import dataclass

from torch import nn

from ckptwrap import _compat
from ckptwrap.modules.blocks import named_parts


@dataclass(frozen=True)
class Identity:
    """What a plan remembers of its model, to refuse another."""

    name: str
    structure: str  # a digest of its modules' names and classes
    shapes: str | None  # and of its parameters' shapes, unless a wrapper has flattened them

    @classmethod
    def of(cls, model: nn.Module) -> "Identity":
        parts = named_parts(model)
        classes = [(name, type(part).__name__.removeprefix("FSDP")) for name, part in parts.items()]
        shapes = None
        if not any(_compat.is_fsdp_wrapper(type(module)) for module in model.modules()):
            shapes = _digest([[tuple(weight.shape) for weight in part.parameters(False)] for part in parts.values()])
        return cls(classes[0][1], _digest(classes), shapes)

    def difference(self, other: "Identity") -> str | None:
        if self.structure != other.structure:
            return "its modules differ in number, name or class"
        if None not in (self.shapes, other.shapes) and self.shapes != other.shapes:
            return "its parameters have other shapes"
        return None


def _digest(description: list) -> str:
    return hashlib.sha256(repr(description).encode()).hexdigest()[:16]
