"""The blueprint of a module, with its two exceptions: counts that stay, and weights that FSDP manages."""

import weakref
from collections import OrderedDict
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
    """`attributes` has all of them, in order. Of those, `described` are nodes and `tables` are dicts of nodes."""

    __slots__ = ("counts", "described", "hooks", "sharded", "tables")

    def __init__(self, module: nn.Module, attributes: dict, sharded: bool) -> None:
        self.cls, self.reference, self.attributes = type(module), weakref.ref(module), attributes
        self.sharded = sharded
        self.described: tuple[str, ...] = ()
        self.tables: tuple[str, ...] = _compat.MODULE_TABLES
        self.hooks: dict[str, Any] | None = None
        self.counts: dict[str, int] | None = None

    def find_counts(self) -> None:
        """After forward: note the ints that it increased."""
        if (module := self.reference()) is None:
            return
        for name, now in module.__dict__.copy().items():
            if type(now) is int and now is not self.attributes.get(name) and name != FORWARD_COUNTER:
                before = self.attributes.get(name, getattr(self.cls, name, 0))
                if type(before) is int and now > before:
                    self.counts = {**(self.counts or {}), name: before}

    def rebuild(self, instance: Any, build: Build) -> dict:
        attributes = self.attributes.copy()
        for name in self.described:
            attributes[name] = build(attributes[name])
        for name in self.tables:
            table = attributes[name]
            attributes[name] = build.fill({}, table) if table else {}
        for name in _compat.HOOK_TABLES:
            attributes[name] = OrderedDict() if self.hooks is None else self.hooks[name].copy()
        own = instance.__dict__
        if self.sharded:
            attributes.update(_managed(own))
            build.callback(_hand_over_weights, attributes, own)
        if self.counts and build.is_replay:
            known = (name for name in self.counts if name in attributes or hasattr(self.cls, name))
            attributes.update({name: Count(self.counts[name]) for name in known})
            build.callback(_keep_counts, self.counts, attributes, own)
        return attributes


def _keep_counts(counts: dict[str, int], lent: dict, own: dict) -> None:
    for name, before in counts.items():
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
