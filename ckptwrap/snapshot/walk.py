"""Walks everything that a call can reach from its arguments and modules, and describes it."""

import dataclasses
import functools
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ckptwrap import _compat
from ckptwrap.modules import routing
from ckptwrap.snapshot import generators, kinds, memory, objects
from ckptwrap.snapshot.history import History
from ckptwrap.snapshot.holders import MISSING, read_cell
from ckptwrap.snapshot.kinds import ATOMS
from ckptwrap.snapshot.nodes import Container, Copy, Flat, Node, Reference, RewindableIterator, Tuple
from ckptwrap.snapshot.objects import ForeignState, ModuleState, ObjectState, State, WeightState
from ckptwrap.snapshot.tensors import FoundTensors, StandIn

# Deep enough for a cache of caches of layers; a reference to a whole trainer is not followed to its data sets.
_OBJECT_DEPTH = 4

_NO_HOOKS = dict.fromkeys(_compat.HOOK_TABLES)


class WalkPosition(NamedTuple):
    """How deep in objects a walk is, and whether it is inside an argument or a sharded module."""

    depth: int = 0
    in_argument: bool = False
    in_sharded: bool = False


IN_ARGUMENT = WalkPosition(in_argument=True)


class Owner:
    """A module, object or weight with attributes, and the mutable things that those lead to."""

    __slots__ = ("buffers", "containers", "instance", "is_comparable")

    def __init__(self, instance: Any) -> None:
        self.instance = instance
        self.containers: list[Any] = []
        self.buffers: list[Tensor] = []
        self.is_comparable = True  # whether comparing its attributes, containers and buffers shows every change


class Walk:
    """One pass over everything that some values lead to.

    `describe` returns what stands for a value; the attributes list what was found on the way.

    `known` has the results of an earlier walk, by id. Owners whose ids are in `postponed` are only listed.
    """

    def __init__(
        self, found: FoundTensors, entered: nn.Module | None = None, known: dict[int, Any] | None = None
    ) -> None:
        self.found = found
        self.states: list[State] = []
        self.owners: list[Owner] = []
        self.generators: list[generators.Source] = []
        self.obstacle: str | None = None  # why this forward cannot run a second time
        self.lazy: str | None = None  # the name of a weight or buffer that has no shape yet
        self.seen: dict[int, Any] = {}
        self.classes: set[type] = set()  # the classes of the modules and objects
        self.roots: list[Any] = []  # hooks, other functions, and objects that are searched only by the names in code
        self.postponed: dict[int, tuple[Any, WalkPosition] | None] = {}
        self.rewinds_iterators = False  # see `RewindableIterator`
        self._known = known or {}
        self._entered = entered  # the module being called, whose own hooks run outside the call
        self._owner = Owner(None)
        self._only_sources = False

    def describe(self, value: Any, name: Any, place: WalkPosition = WalkPosition()) -> Any:  # noqa: B008
        cls: type = type(value)
        if cls in ATOMS:
            return value
        if (described := self.seen.get(id(value))) is None and (described := self._known.get(id(value))) is None:
            described = self.seen[id(value)] = _describer(cls)(self, value, name, place)
        return described

    def has_described(self, value: Any) -> bool:
        return isinstance(self.seen.get(id(value)) or self._known.get(id(value)), Node)

    def resume(self, instance: Any, place: WalkPosition) -> None:
        """Describe an owner that an earlier walk postponed."""
        cls: type = type(instance)
        self.seen[id(instance)] = _describer(cls)(self, instance, "", place)

    def _items(self, items: Any, place: WalkPosition) -> dict:
        return {key: value if type(value) in ATOMS else self.describe(value, key, place) for key, value in items}

    def _itself(self, value: Any, name: Any, place: WalkPosition) -> Any:
        return value

    def _tensor(self, tensor: Tensor, name: Any, place: WalkPosition) -> Any:
        name = name if type(name) is str else repr(name)
        if self._only_sources:
            return tensor
        if type(tensor) is not Tensor and nn.parameter.is_lazy(tensor):
            self.lazy, self._owner.is_comparable = name, False
            return tensor
        if place.in_sharded and memory.is_weight(tensor):
            self.found.watch(tensor, name)
            return tensor
        described = self.seen[id(tensor)] = self.found.add(tensor, name, place.in_argument)
        if described is not tensor and described.attributes:
            described.attributes = self._attributes(tensor, place)
        if described is tensor and isinstance(tensor, nn.Parameter):
            self.states.append(WeightState(tensor, self._attributes(tensor, place)))
            self._owner.containers.append(vars(tensor))
        elif type(described) is StandIn and memory.is_dense(tensor) and not described.is_parameter:
            self._owner.buffers.append(tensor)
        else:
            self._owner.is_comparable = False
        return described

    def _attributes(self, tensor: Tensor, place: WalkPosition) -> dict:
        """Describe a tensor's attributes, but not the shards, buffers and functions that trainers hang on weights."""
        attributes = vars(tensor).copy()
        if not memory.is_weight(tensor):
            return self._items(attributes.items(), place)
        if attributes and not _compat.is_managed_by_fsdp(tensor):
            parts = set(map(id, _compat.inner_tensors(tensor)))  # the parts of a subclass are the weight itself
            own = [(k, v) for k, v in attributes.items() if not (callable(v) or _is_large(v) or id(v) in parts)]
            attributes.update(self._items(own, place._replace(in_argument=False)))
        return attributes

    def _generator(self, generator: Any, name: Any, place: WalkPosition) -> Any:
        if (source := generators.explicit_source(str(name), generator)) is not None:
            self.generators.append(source)
        return generator

    def _iterator(self, iterator: Any, name: Any, place: WalkPosition) -> Any:
        self.obstacle = f"it can reach the iterator '{name}', which cannot be rewound"
        attributes = getattr(self._owner.instance, "__dict__", {})
        return (
            RewindableIterator(attributes, name)
            if self.rewinds_iterators and attributes.get(name) is iterator
            else iterator
        )

    def _callable(self, function: Any, name: Any, place: WalkPosition) -> Any:
        """Leave a function as it is, but find the objects that it is bound to."""
        self.seen[id(function)] = function
        self.roots.append(function)
        if type(function) is types.FunctionType:
            defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
            self._find_sources([*closure_of(function), *defaults], name, place)
        elif isinstance(function, functools.partial):
            for value in (function.func, *function.args, *function.keywords.values()):
                self._bound(value, name, place)
        else:
            self._bound(function.__self__, name, place)
        return function

    def _holder(self, instance: Any, name: Any, place: WalkPosition) -> Any:
        """Leave an object such as a sampler as it is, but find its generators and iterators."""
        self.seen[id(instance)] = instance
        self._leave(instance, name, place)
        if place.depth < _OBJECT_DEPTH:
            values = [value for key, value in getattr(instance, "__dict__", {}).items() if key != "dataset"]
            self._find_sources(values, name, place._replace(depth=place.depth + 1))
        return instance

    def _leave(self, value: Any, name: Any, place: WalkPosition) -> Any:
        """Leave a value as it is, for a `CodeScope` to follow the names in the code into it."""
        self.roots.append(value)
        return value

    def _bound(self, value: Any, name: Any, place: WalkPosition) -> None:
        cls: type = type(value)
        if _describer(cls) in _BINDABLE:
            self.describe(value, name, place._replace(in_argument=False))
        else:
            self._find_sources([value], name, place)

    def _find_sources(self, values: list, name: Any, place: WalkPosition) -> None:
        """Find only the generators and iterators that these values lead to. The rest is left as it is."""
        if not values:
            return
        search = self if self._only_sources else Walk(FoundTensors(History()), known=self._known)
        search._only_sources = True
        for value in values:
            if isinstance(value, torch.quasirandom.SobolEngine):
                search.obstacle = f"'{name}' holds a SobolEngine in a closure"
            elif not isinstance(value, nn.Module):
                search.describe(value, name, place._replace(in_argument=False))
        if search is not self:
            self.generators += search.generators
            self.obstacle = self.obstacle or search.obstacle

    def _flat(self, container: Any, name: Any, place: WalkPosition) -> Any:
        self._owner.containers.append(container)
        return Flat(container)

    def _array(self, array: np.ndarray, name: Any, place: WalkPosition) -> Any:
        if array.nbytes > memory.SMALL_BYTES:
            return array
        self._owner.is_comparable = False
        return Flat(array)

    def _tuple(self, value: tuple, name: Any, place: WalkPosition) -> Any:
        items = [self.describe(item, name, place) for item in value]
        return Tuple(type(value), items) if any(isinstance(item, Node) for item in items) else value

    def _container(self, container: Any, name: Any, place: WalkPosition) -> Any:
        base, is_mapping = kinds.base_of(type(container)), isinstance(container, dict)
        if type(container) is base and ATOMS.issuperset(map(type, container.values() if is_mapping else container)):
            return self._flat(container, name, place)
        self._owner.containers.append(container)
        self._owner.is_comparable &= type(container) is base
        node = self.seen[id(container)] = Container(container, base)
        if is_mapping:
            node.contents = self._items(list(base.items(container)), place)
        else:
            node.contents = [self.describe(item, name, place) for item in list(base.__iter__(container))]
        node.attributes = self._items(getattr(container, "__dict__", {}).items(), place)
        return node

    def _object(self, instance: Any, name: Any, place: WalkPosition) -> Any:
        if place.depth >= _OBJECT_DEPTH:
            return self._leave(instance, name, place)
        self.classes.add(cls := type(instance))
        attributes = dict(getattr(instance, "__dict__", ()))
        slots = _compat.slot_names(cls) if hasattr(cls, "__slots__") else ()
        # A record's fields are arguments like any other. What a cache holds is its state.
        inside = WalkPosition(place.depth + 1, place.in_argument and dataclasses.is_dataclass(cls), place.in_sharded)
        if slots or isinstance(instance, types.SimpleNamespace):
            node = self.seen[id(instance)] = Copy(cls, object if slots else types.SimpleNamespace)
            attributes.update({slot: getattr(instance, slot) for slot in slots if hasattr(instance, slot)})
            node.attributes = self._items(attributes.items(), inside)
            self._owner.is_comparable = False
            return node
        if not (cls.__weakrefoffset__ and cls.__dictoffset__):
            return instance
        return self._visit(
            instance, place, lambda reference: ObjectState(reference, self._items(attributes.items(), inside))
        )

    def _visit(self, instance: Any, place: WalkPosition, state_of: Callable[[Reference], State]) -> Reference:
        reference = self.seen[id(instance)] = self._known.get(id(instance)) or Reference(instance)
        if id(instance) in self.postponed:
            self.postponed[id(instance)] = instance, place
            return reference
        outer, self._owner = self._owner, Owner(instance)
        self.owners.append(self._owner)
        self.states.append(state_of(reference))
        self._owner = outer
        return reference

    def _module(self, module: nn.Module, name: Any, place: WalkPosition) -> Any:
        if self._only_sources:
            return module
        self.classes.add(cls := type(module))
        shards = _compat.is_sharding(cls) and module is not self._entered
        inside = WalkPosition(place.depth, False, place.in_sharded or shards)
        state_of = self._foreign_state if objects.is_foreign(cls) else self._module_state
        return self._visit(module, inside, functools.partial(state_of, module, inside))

    def _foreign_state(self, module: nn.Module, place: WalkPosition, _: Reference) -> ForeignState:
        self._owner.is_comparable = False
        self._items(module.named_children(), place)
        if isinstance(module, nn.parallel.DistributedDataParallel):  # this flag says whether forward broadcasts buffers
            return ForeignState(module, {"require_forward_param_sync": module.require_forward_param_sync})
        if not isinstance(module, torch.jit.ScriptModule):
            return ForeignState(module, {})
        for key, weight in module.named_parameters(recurse=False):
            self.found.watch(weight, key)
        buffers = [("training", module.training), *module.named_buffers(recurse=False)]
        return ForeignState(module, self._items(buffers, place))

    def _module_state(self, module: nn.Module, place: WalkPosition, reference: Reference) -> ModuleState:
        attributes, owner = module.__dict__.copy(), self._owner
        attributes.pop(routing.CACHE, None)
        state = ModuleState(reference, attributes, place.in_sharded)
        owner.containers += *_compat.hook_tables(attributes), *_compat.module_tables(attributes)
        if any(_compat.hook_tables(attributes)):
            state.hooks = {key: attributes[key].copy() for key in _compat.HOOK_TABLES}
            if module is not self._entered:
                for hook in _compat.forward_hooks(module):
                    self._bound(hook, "a hook", place)
        attributes.update(_NO_HOOKS)
        if place.in_sharded:
            self._leave_weights_out(state)
        for key in state.tables:
            table = attributes[key]
            attributes[key] = self._items(table.items(), place) if table else None
        names = attributes.keys() - _compat.MODULE_INTERNALS
        if not ATOMS.issuperset(map(type, map(attributes.__getitem__, names))):
            attributes.update(self._items([(key, attributes[key]) for key in sorted(names)], place))
            state.described = tuple(key for key in names if isinstance(attributes[key], Node))
        if isinstance(module, nn.RNNBase) and _draws_in_cudnn(module):
            self.obstacle = f"cuDNN keeps the dropout state of its {type(module).__name__} to itself"
        return state

    def _leave_weights_out(self, state: ModuleState) -> None:
        self._owner.is_comparable = False
        state.tables = tuple(key for key in state.tables if key != _compat.PARAMETER_TABLE)
        for name, weight in state.attributes.pop(_compat.PARAMETER_TABLE).items():
            if weight is not None:
                self.found.watch(weight, name)
        for name in [name for name, value in state.attributes.items() if objects.is_managed(value)]:
            del state.attributes[name]


_BINDABLE: set[Callable] = {Walk._module, Walk._object, Walk._callable, Walk._generator, Walk._holder}


def closure_of(function: Any) -> Iterator[Any]:
    cells = function.__closure__ or () if type(function) is types.FunctionType else ()
    return (value for value in map(read_cell, cells) if value is not MISSING)


def _is_large(value: Any) -> bool:
    return isinstance(value, Tensor) and memory.size_of(value) > memory.SMALL_BYTES


def _draws_in_cudnn(rnn: nn.RNNBase) -> bool:
    draws = rnn.training and rnn.dropout > 0 and rnn.num_layers > 1
    return draws and any(map(torch.backends.cudnn.is_acceptable, rnn.parameters()))


@functools.lru_cache(maxsize=1024)
def _describer(cls: Any) -> Callable[[Walk, Any, Any, WalkPosition], Any]:
    if issubclass(cls, Tensor):
        return Walk._tensor
    if issubclass(cls, nn.Module):
        return Walk._module
    if issubclass(cls, tuple):
        return Walk._tuple
    if issubclass(cls, kinds.CONTAINERS):
        return Walk._container
    if cls in (set, bytearray):
        return Walk._flat
    if issubclass(cls, (types.FunctionType, functools.partial, *kinds.METHODS)):
        return Walk._callable
    if cls is np.ndarray:
        return Walk._array
    if issubclass(cls, generators.EXPLICIT_TYPES):
        return Walk._generator
    if issubclass(cls, (threading.local, torch.jit.ScriptFunction)):
        return Walk._leave
    if kinds.is_plain(cls) and not hasattr(cls, "__del__"):  # `__del__` would run for the replay's stand-in
        return Walk._object
    if kinds.is_iterator(cls):
        return Walk._iterator
    return Walk._holder if kinds.is_plain(cls) or kinds.is_for_loading(cls) else Walk._itself


def forget_classes() -> None:
    """Empty the caches keyed by class. A parametrized module has its own class, which keeps the module alive."""
    _describer.cache_clear()
    kinds.is_plain.cache_clear()
