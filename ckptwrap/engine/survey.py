"""Walks everything that a call can reach from its arguments and modules, and draws a blueprint of it."""

import collections
import dataclasses
import enum
import functools
import itertools
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ckptwrap import _compat
from ckptwrap.engine import generators, memory, modules
from ckptwrap.engine.blueprint import Container, Copy, Flat, Instance, Node, Position, Tuple
from ckptwrap.engine.slots import Slots

ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, type, range, slice, types.FunctionType}
    | {torch.dtype, torch.device, torch.Size}
)
_CONTAINERS = (collections.OrderedDict, collections.defaultdict, dict, list, collections.deque)

# Locks, loggers, process groups and FSDP's bookkeeping belong to more than this call.
_SHARED_PACKAGES = (sys.stdlib_module_names | {"torch", "fairscale", "ckptwrap"}) - {"argparse", "collections"}

# Deep enough for a cache of caches of layers; a reference to a whole trainer is not followed to its data sets.
_OBJECT_DEPTH = 4

_POSITIONS: set[type] = {type(iter(sequence)) for sequence in ((), list[int](), range(0))}
if sys.version_info < (3, 12):  # later ones deprecate copying it
    _POSITIONS.add(itertools.count)

_NO_HOOKS = dict.fromkeys(_compat.HOOK_TABLES)


class Survey:
    """`describe` returns a value's blueprint; the attributes list what was found on the way."""

    def __init__(self, slots: Slots, entered: nn.Module | None = None) -> None:
        self.slots = slots
        self.modules: list[modules.ModuleState] = []
        self.generators: list[generators.Source] = []
        self._entered = entered  # its hooks, FSDP's among them, run outside the call
        self._seen: dict[int, Any] = {}
        self._depth = 0
        self._in_argument = False
        self._in_sharded = False

    def describe_argument(self, value: Any, name: str) -> Any:
        self._in_argument = True
        described = self.describe(value, name)
        self._in_argument = False
        return described

    def describe(self, value: Any, name: str) -> Any:
        cls: type = type(value)
        if cls in ATOMS:
            return value
        if (described := self._seen.get(id(value))) is None:
            described = self._seen[id(value)] = _describer(cls)(self, value, name)
        return described

    def _items(self, items: Any) -> dict:
        return {key: value if type(value) in ATOMS else self.describe(value, key) for key, value in items}

    def _itself(self, value: Any, name: str) -> Any:
        return value

    def _tensor(self, tensor: Tensor, name: Any) -> Any:
        return self.slots.add(tensor, name if type(name) is str else repr(name), self._in_argument)

    def _parameter(self, weight: Tensor, name: Any) -> Any:
        return self.slots.add_parameter(weight, name if type(name) is str else repr(name))

    def _generator(self, generator: Any, name: str) -> Any:
        if (source := generators.explicit_source(str(name), generator)) is not None:
            self.generators.append(source)
        return generator

    def _flat(self, container: Any, name: str) -> Any:
        return Flat(container)

    def _iterator(self, iterator: Any, name: str) -> Any:
        if type(iterator) in _POSITIONS:
            return Position(iterator)
        self.slots.unrepeatable |= self._depth == 0  # one inside another object is taken to be that object's affair
        return iterator

    def _array(self, array: np.ndarray, name: str) -> Any:
        return Flat(array) if array.nbytes <= memory.SMALL_BYTES else array

    def _tuple(self, value: tuple, name: str) -> Any:
        items = [self.describe(item, name) for item in value]
        return Tuple(type(value), items) if any(isinstance(item, Node) for item in items) else value

    def _container(self, container: Any, name: str) -> Any:
        base: Any = next(base for base in _CONTAINERS if isinstance(container, base))
        is_mapping = isinstance(container, dict)
        if type(container) is base and ATOMS.issuperset(map(type, container.values() if is_mapping else container)):
            return Flat(container)
        node = self._seen[id(container)] = Container(container, base)
        if is_mapping:
            node.contents = self._items(list(base.items(container)))
        else:
            node.contents = [self.describe(item, name) for item in list(base.__iter__(container))]
        node.attributes = self._items(getattr(container, "__dict__", {}).items())
        return node

    def _object(self, instance: Any, name: str) -> Any:
        if self._depth >= _OBJECT_DEPTH:
            return instance
        cls = type(instance)
        attributes = dict(getattr(instance, "__dict__", ()))
        slots = _compat.slot_names(cls) if hasattr(cls, "__slots__") else ()
        node: Copy | Instance
        if isinstance(instance, types.SimpleNamespace):
            node = Copy(cls, types.SimpleNamespace)
        elif slots:
            node = Copy(cls, object)
            attributes.update({slot: getattr(instance, slot) for slot in slots if hasattr(instance, slot)})
        elif cls.__weakrefoffset__ and cls.__dictoffset__:
            node = Instance(instance)
        else:
            return instance
        self._seen[id(instance)] = node
        in_argument = self._in_argument
        # A record's fields are arguments like any other. What a cache holds is its state.
        self._in_argument = in_argument and dataclasses.is_dataclass(cls)
        self._depth += 1
        node.attributes = self._items(attributes.items())
        self._depth -= 1
        self._in_argument = in_argument
        return node

    def _foreign(self, module: nn.Module, name: str) -> Any:
        node = self._seen[id(module)] = modules.Foreign(module)
        outer = self._in_argument, self._in_sharded
        self._in_argument, self._in_sharded = False, self._in_sharded or _compat.is_fsdp_wrapper(type(module))
        node.children = [self.describe(child, name) for child in module.children()]
        if isinstance(module, torch.jit.ScriptModule):
            node.buffers = self._items([("training", module.training), *module.named_buffers(recurse=False)])
            for key, weight in module.named_parameters(recurse=False):
                self.slots.watch(weight, key)
        self._in_argument, self._in_sharded = outer
        return node

    def _fsdp2(self, module: nn.Module, name: str) -> Any:
        outer = self._in_sharded
        self._in_sharded = outer or module is not self._entered
        node = self._module(module, name)
        self._in_sharded = outer
        return node

    def _module(self, module: nn.Module, name: str) -> Any:
        sharded, state = self._in_sharded, module.__dict__.copy()
        node = self._seen[id(module)] = modules.ModuleState(module, state, sharded)
        self.modules.append(node)
        in_argument, self._in_argument = self._in_argument, False
        if any(_compat.hook_tables(state)):  # hooks are called as they are: what they hold is their own
            node.hooks = {key: state[key].copy() for key in _compat.HOOK_TABLES}
        state.update(_NO_HOOKS)
        if sharded:
            self._leave_weights_out(node)
        for key in node.tables:
            table = state[key]
            state[key] = self._items(table.items()) if table else None
        names = state.keys() - _compat.MODULE_INTERNALS
        if not ATOMS.issuperset(map(type, map(state.__getitem__, names))):
            state.update(self._items([(key, state[key]) for key in sorted(names)]))
            node.described = tuple(key for key in names if isinstance(state[key], Node))
        self._in_argument = in_argument
        return node

    def _leave_weights_out(self, node: modules.ModuleState) -> None:
        node.tables = tuple(key for key in node.tables if key != _compat.PARAMETER_TABLE)
        for name, weight in node.attributes.pop(_compat.PARAMETER_TABLE).items():
            if weight is not None:
                self.slots.watch(weight, name)
        for name in [name for name, value in node.attributes.items() if modules.is_managed(value)]:
            del node.attributes[name]


def _is_plain_class(cls: type) -> bool:
    """Whether an instance is nothing but its attributes, and only this call's concern."""
    if issubclass(cls, types.SimpleNamespace):
        return True
    module = str(cls.__module__)
    is_data = module.startswith("torch.distributions") or (module == "types" and dataclasses.is_dataclass(cls))
    if (module.partition(".")[0] in _SHARED_PACKAGES and not is_data) or issubclass(cls, (enum.Enum, type)):
        return False
    if hasattr(cls, "__del__"):
        return False
    try:
        object.__new__(cls)
    except TypeError:  # part of it is written in C
        return False
    return True


@functools.lru_cache(maxsize=1024)
def _describer(cls: type) -> Callable[[Survey, Any, str], Any]:
    if cls is nn.Parameter:
        return Survey._parameter
    if issubclass(cls, Tensor):
        return Survey._tensor
    if issubclass(cls, nn.Module):
        if modules.is_foreign(cls):
            return Survey._foreign
        return Survey._fsdp2 if _compat.is_fsdp2(cls) else Survey._module
    if issubclass(cls, tuple):
        return Survey._tuple
    if issubclass(cls, _CONTAINERS):
        return Survey._container
    if cls in (set, bytearray):
        return Survey._flat
    if cls.__module__ in ("builtins", "itertools") and hasattr(cls, "__next__"):
        return Survey._iterator
    if cls is np.ndarray:
        return Survey._array
    if issubclass(cls, generators.EXPLICIT_TYPES):
        return Survey._generator
    return Survey._object if _is_plain_class(cls) else Survey._itself


def is_constant(value: Any) -> bool:
    """Whether a blueprint would hold it as it is."""
    if type(value) is tuple:
        return ATOMS.issuperset(map(type, value))
    cls: type = type(value)
    return _describer(cls) is Survey._itself
