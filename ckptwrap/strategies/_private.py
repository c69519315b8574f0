"""The private torch calls that the strategies need."""

import copy

from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode

__all__ = ["FakeTensorMode", "copy_calling_convention"]


def copy_calling_convention(source: fx.Graph, target: fx.Graph) -> None:
    """A graph traced with nested arguments flattens them in its generated code."""
    target.set_codegen(copy.deepcopy(source._codegen))
