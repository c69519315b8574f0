"""What a step's memory depends on, as far as can be told before it runs."""

import itertools
import operator
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ckptwrap import _compat
from ckptwrap.measure.meter import device_of
from ckptwrap.modules import routing
from ckptwrap.snapshot import memory

_training = operator.attrgetter("training")


class Batch(NamedTuple):
    """What must be equal for two calls to be comparable, and the sizes in which they may differ."""

    kind: Hashable
    shapes: tuple[tuple[int, ...], ...]


def describe_call(args: tuple, kwargs: dict[str, Any]) -> Batch:
    """Of a model. A flag counts if it is an argument itself; a list of them is data."""
    values = (*args, *kwargs.values())
    tensors = [leaf for value in values for leaf in leaves_in(value) if isinstance(leaf, Tensor)]
    flags = tuple([value for value in values if type(value) is bool])
    return Batch((tuple(kwargs), flags, _kinds_of(tensors)), tuple(map(_shape_of, tensors)))


def describe_input(args: tuple, kwargs: dict[str, Any]) -> Batch:
    """Of a block. Its first floating-point tensor gives the size, since masks and positions follow from that."""
    tensors = memory.tensor_arguments(args, kwargs)
    first = next((tensor for tensor in tensors if tensor.is_floating_point()), None)
    return Batch(_kinds_of(tensors), () if first is None else (_shape_of(first),))


def _kinds_of(tensors: list[Tensor]) -> Hashable:
    return tuple([(tensor.dtype, tensor.dim(), tensor.requires_grad, tensor.is_nested) for tensor in tensors])


def _shape_of(tensor: Tensor) -> tuple[int, ...]:
    return (tensor.numel(),) if tensor.is_nested else tuple(tensor.shape)


class ModelState(NamedTuple):
    """What sets a model's memory beside its batch. Each of the first three has a byte for a module or a weight."""

    modes: bytes
    trainable: bytes
    compiled: bytes
    autocast: torch.dtype | None
    device: torch.device


class ModelIndex:
    """A model's modules and tables in flat lists, so that its `state()` takes microseconds. It lives on the model."""

    def __init__(self, model: nn.Module) -> None:
        parts = list(model.modules())
        self._parts = parts[1:]
        self._children = [table for part in parts if isinstance(table := _compat.children_of(part), dict) and table]
        self._known = [table.copy() for table in self._children]
        self._weights = [table for part in parts if (table := _compat.module_tables(vars(part))[0])]
        self._routed = [vars(part) for part in parts if routing.behaviour_of(part) is not None]
        self._has_compiled_wrapper = any(_compat.inside_wrappers(p) is not p and _compat.is_compiled(p) for p in parts)
        self._place, self.device = self._first_device(), device_of(model)
        self.is_sharded = _compat.has_sharding(model)

    @classmethod
    def of(cls, model: nn.Module) -> "ModelIndex":
        cache = routing.cache_of(model)
        known = cache.get(cls)
        if known is None or known._children != known._known or known._place != known._first_device():
            known = cache[cls] = cls(model)
        return known

    def weights(self) -> Iterator[Any]:
        """With None for one that is not set, and a shared one more than once."""
        return itertools.chain.from_iterable(map(_values, self._weights))

    def _first_device(self) -> Any:
        return getattr(next(self.weights(), None), "device", None)

    def state(self, model: nn.Module) -> ModelState:
        kind = self.device.type
        return ModelState(
            bytes([model.training, *map(_training, self._parts)]),
            bytes(map(getattr, self.weights(), itertools.repeat("requires_grad"), itertools.repeat(False))),
            bytes([self._has_compiled_wrapper, *map(_compat.has_compiled_call, self._routed)]),
            torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None,
            self.device,
        )


_values = operator.methodcaller("values")


def leaves_in(value: Any, depth: int = 4) -> Iterator[Any]:
    """What a batch or a model's output holds, through mappings, sequences and plain objects."""
    parts: Iterable | None = None
    if isinstance(value, Tensor):
        pass
    elif isinstance(value, Mapping):
        parts = value.values()
    elif isinstance(value, (list, tuple)):
        parts = value
    elif hasattr(value, "__dict__") and not isinstance(value, (nn.Module, type)):
        parts = vars(value).values()
    if parts is None:
        yield value
    elif depth:
        for part in parts:
            yield from leaves_in(part, depth - 1)
