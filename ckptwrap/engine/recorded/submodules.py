"""Tells whether a module's calls can be recorded, and finds the paths by which `keep=` names its submodules."""

from typing import Any

import torch
from torch import nn

from ckptwrap import _compat
from ckptwrap.modules import routing


class Submodules:
    """A module's submodules by path, and the `obstacle`, if any, to recording its calls.

    It lives on the module, and is made anew when a submodule is added, replaced or switched between modes.
    """

    def __init__(self, module: nn.Module) -> None:
        named = list(module.named_modules())
        self.paths = {id(part): path for path, part in named}
        self.weights = list(module.parameters())
        self._own = _compat.children_of(module)
        tables = (_compat.children_of(part) for _, part in named)
        self._tables = [table for table in tables if isinstance(table, dict) and table]  # TorchScript's are no dicts
        self._known = [table.copy() for table in self._tables]
        self._attention = [part for _, part in named[1:] if isinstance(part, nn.MultiheadAttention)]
        self._modes = self._modes_now(module)
        found = ((path, _obstacle(part, module)) for path, part in named)
        self.obstacle = next((f"'{path}' {why}" if path else f"it {why}" for path, why in found if why), None)

    @classmethod
    def of(cls, module: nn.Module) -> "Submodules":
        cache = routing.cache_of(module)
        if (known := cache.get(cls)) is None or not known._is_current(module):
            known = cache[cls] = cls(module)
        return known

    def _is_current(self, module: nn.Module) -> bool:
        is_own = self._own is _compat.children_of(module)
        return is_own and self._tables == self._known and self._modes == self._modes_now(module)

    def _modes_now(self, module: nn.Module) -> list[Any]:
        return [module.training, *(takes_fast_path(part, module) for part in self._attention)]


def _obstacle(part: nn.Module, block: nn.Module) -> str | None:
    if part is not block:  # the block's own hooks and compilation are outside its forward
        if _compat.is_compiled(part):
            return "is compiled"
        if isinstance(part, torch.jit.ScriptModule):
            return "is a TorchScript module"
        if _compat.is_sharding(type(part)):
            return "is an FSDP unit, which frees its weights after forward"
    if takes_fast_path(part, block):
        return "is an attention layer in eval mode, whose fast path any recording would switch off"
    for weight in part.parameters(recurse=False):
        if not (
            nn.parameter.is_lazy(weight) or _compat.has_own_memory(type(weight)) or _compat.is_wrapper_subclass(weight)
        ):
            return f"has a {type(weight).__name__} for a weight, which does not say what tensors it is made of"
    return None


def takes_fast_path(part: nn.Module, block: nn.Module) -> bool:
    """Whether `part` is an attention layer that would take torch's fused path, which a function mode switches off."""
    if not isinstance(part, nn.MultiheadAttention) or part.training or not part.batch_first:
        return False
    return block.training or not any(weight.requires_grad for weight in part.parameters())
