"""The blueprint of a module, with its two exceptions: counts that stay, and weights that FSDP manages."""

from typing import Any

import torch
from torch import Tensor, nn

from ckptwrap import _compat
from ckptwrap.engine import memory
from ckptwrap.engine.blueprint import Build, Instance, Node

FORWARD_COUNTER = "_checkpoint_fwd_counter"


class Count(int):
    """An int that stays a Count only while it is increased by one, which tells a count from a cached length."""

    def __add__(self, other: Any) -> Any:
        total = int.__add__(self, other)
        return Count(total) if type(other) is int and other == 1 else total

    __radd__ = __add__


def is_managed(value: object) -> bool:
    return isinstance(value, Tensor) and memory.is_weight(value)


class ModuleState(Instance):
    __slots__ = ("counts", "sharded", "tables", "unchanged")

    def __init__(self, module: nn.Module, sharded: bool) -> None:
        super().__init__(module)
        self.sharded = sharded
        self.tables: dict[str, dict] = {}
        self.unchanged: dict[str, Any] = {}
        self.counts: dict[str, int] = {}

    def find_counts(self) -> None:
        """After forward: note the ints that it increased."""
        if (module := self.reference()) is None:
            return
        state = module.__dict__
        for name in state.keys() - _compat.MODULE_INTERNALS:
            now = state[name]
            if type(now) is int and now is not self.attributes.get(name) and name != FORWARD_COUNTER:
                before = self.attributes.get(name, getattr(self.cls, name, 0))
                if type(before) is int and now > before:
                    self.counts[name] = before

    def lend(self, instance: Any, attributes: dict, build: Build) -> None:
        own = instance.__dict__
        attributes.update(self.unchanged)
        for name, table in self.tables.items():
            attributes[name] = build.fill(type(table)(), table) if table else type(table)()
        if self.sharded:
            attributes.update(_managed(own))
            build.callback(_hand_over_weights, attributes, own)
        if self.counts and build.is_replay:
            known = (name for name in self.counts if name in attributes or hasattr(self.cls, name))
            attributes.update({name: Count(self.counts[name]) for name in known})
            build.callback(self._keep_counts, attributes, own)
        super().lend(instance, attributes, build)

    def _keep_counts(self, lent: dict, own: dict) -> None:
        for name, before in self.counts.items():
            if isinstance(lent.get(name), Count) and isinstance(own.get(name), int):
                for _ in range(lent[name] - before):
                    own[name] += 1


def _managed(state: dict) -> dict:
    return {name: value for name, value in state.items() if name == _compat.PARAMETER_TABLE or is_managed(value)}


def _hand_over_weights(lent: dict, own: dict) -> None:
    for name in _managed(own):
        del own[name]
    own.update(_managed(lent))


class Foreign(Node):
    """A module whose own state is not ours to exchange: a parallel wrapper, or one that lives in TorchScript."""

    __slots__ = ("buffers", "children", "module")

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.children: list = []
        self.buffers: dict[str, Any] = {}

    def make(self, build: Build) -> Any:
        module = build.made[self] = self.module
        for child in self.children:
            build(child)
        for name, value in self.buffers.items():
            build.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, build(value))
        if build.is_replay and _compat.is_fairscale_fsdp(type(module)):
            build.enter_context(_compat.fairscale_replay(module))
        return module


def is_foreign(cls: type) -> bool:
    return issubclass(cls, (torch.jit.ScriptModule, nn.parallel.DistributedDataParallel)) or _compat.is_fsdp_wrapper(
        cls
    )
