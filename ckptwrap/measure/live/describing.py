"""What a step's memory depends on, as far as can be told before it runs."""

import operator
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ckptwrap import _compat
from ckptwrap.measure.meter import device_of
from ckptwrap.modules import routing
from ckptwrap.snapshot import memory

_training, _requires_grad = operator.itemgetter("training"), operator.attrgetter("requires_grad")
_PLAIN = frozenset({type(None), bool, int, float, str})


class Batch(NamedTuple):
    """What must be equal for two calls to be comparable, and the sizes in which they may differ."""

    kind: Hashable
    shapes: tuple[tuple[float, ...], ...]


def describe_call(args: tuple, kwargs: dict[str, Any]) -> Batch:
    """Describe a model's arguments. A bool that is an argument itself is part of the kind; a list of bools is data."""
    values = (*args, *kwargs.values())
    tensors, flags = tensors_in(values), [value for value in values if type(value) is bool]
    return Batch((*kwargs, *flags, _kinds_of(tensors)), tuple(map(_shape_of, tensors)))


def describe_input(args: tuple, kwargs: dict[str, Any]) -> Batch:
    """Describe a block's arguments. The first floating-point tensor gives the size, since masks follow from it."""
    tensors = memory.tensor_arguments(args, kwargs)
    first = next(filter(Tensor.is_floating_point, tensors), None)
    return Batch(_kinds_of(tensors), () if first is None else (_shape_of(first),))


def _kinds_of(tensors: list[Tensor]) -> Hashable:
    return tuple([(tensor.dtype, tensor.dim(), tensor.requires_grad, tensor.is_nested) for tensor in tensors])


def _shape_of(tensor: Tensor) -> tuple[int, ...]:
    return (tensor.numel(),) if tensor.is_nested else tuple(tensor.shape)


class ModelState(NamedTuple):
    """What sets a model's memory beside its batch."""

    modes: bytes  # `training` of each module that has a behaviour
    trainable: bytes  # `requires_grad` of each weight
    is_compiled: bool
    autocast: torch.dtype | None
    device: torch.device


class ModelIndex:
    """Flat lists of a model's weights and modules, so that `state()` takes microseconds. It is cached on the model.

    It follows every weight, but only the modules that lead to blocks. Walking the rest would show in a step's time.
    """

    def __init__(self, model: nn.Module) -> None:
        parts = list(model.modules())
        # The model's own attributes are left out, since they hold this index.
        self._routed = [vars(part) for part in parts[1:] if routing.behaviour_of(part) is not None]
        above = [part for part in parts if any(routing.behaviour_of(child) for child in _descendants(part, 2))]
        self._children = [table for part in above if isinstance(table := _compat.children_of(part), dict)]
        self._known = [table.copy() for table in self._children]
        tables = (getattr(part, _compat.PARAMETER_TABLE) for part in parts)  # not in a traced module's `vars`
        places = [(table, key) for table in tables for key, weight in table.items() if weight is not None]
        self._tables, self._keys = [table for table, _ in places], [key for _, key in places]
        self._has_compiled_wrapper = any(_compat.inside_wrappers(p) is not p and _compat.is_compiled(p) for p in parts)
        self.device, self.is_sharded = device_of(model), _compat.has_sharding(model)
        self._trainable = self._read_trainable()
        self._first_trained = max(self._trainable.find(1), 0)
        self._place = getattr(self.first_trained(), "device", None)

    @classmethod
    def of(cls, model: nn.Module) -> "ModelIndex":
        cache = routing.cache_of(model)
        if (known := cache.get(cls)) is None or not known._is_current():
            known = cache[cls] = cls(model)
        return known

    def _is_current(self) -> bool:
        try:
            is_same = self._children == self._known and self._read_trainable() == self._trainable
            return is_same and self._place == getattr(self.first_trained(), "device", None)
        except (AttributeError, KeyError):  # a weight has been removed
            return False

    def _read_trainable(self) -> bytes:
        return bytes(map(_requires_grad, self.weights()))

    def weights(self) -> Iterator[Tensor]:
        """Iterate over the model's weights. A shared weight comes more than once."""
        return map(operator.getitem, self._tables, self._keys)

    def first_trained(self) -> Tensor | None:
        """Return the first weight that needs a gradient, or else the first weight."""
        return self._tables[self._first_trained].get(self._keys[self._first_trained]) if self._tables else None

    def state(self, model: nn.Module) -> ModelState:
        kind, routed = self.device.type, [vars(model), *self._routed]
        return ModelState(
            bytes(map(_training, routed)),
            self._trainable,
            self._has_compiled_wrapper or any(map(_compat.compiled_call_in, routed)),
            torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None,
            self.device,
        )


def _descendants(module: nn.Module, depth: int) -> Iterator[nn.Module]:
    for child in module.children() if depth else ():
        yield child
        yield from _descendants(child, depth - 1)


def tensors_in(values: Iterable[Any], depth: int = 4) -> list[Tensor]:
    """Find the tensors in a batch or a model's output, through mappings, sequences and plain objects."""
    found = []
    for value in values:
        if type(value) in _PLAIN:
            continue
        if isinstance(value, Tensor):
            found.append(value)
        elif not depth:
            continue
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value, depth - 1)
        elif isinstance(value, (dict, Mapping)):
            found += tensors_in(value.values(), depth - 1)
        elif hasattr(value, "__dict__") and not isinstance(value, (nn.Module, type)):
            found += tensors_in(vars(value).values(), depth - 1)
    return found
