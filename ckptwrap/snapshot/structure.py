"""A wrapped module's description, made once and checked against the module in bulk on every call.

Most of a block never changes, and comparing dicts in C costs a twentieth of describing them. The owners that do change,
or that cannot be compared, are left out, and each call describes them as it does its arguments.
"""

import copy
import itertools
import operator
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor, nn

from ckptwrap import _compat, patching
from ckptwrap.snapshot.history import History
from ckptwrap.snapshot.objects import FORWARD_COUNTER
from ckptwrap.snapshot.tensors import Found
from ckptwrap.snapshot.walk import Owner, Walk

_placement = operator.attrgetter("shape", "requires_grad")


class _Same:
    """Equal to one object only, in place of a tensor or array, whose own `==` computes."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return other is self.value


class _Anything:
    def __eq__(self, other: object) -> bool:
        return True


def _comparable(container: Any) -> Any:
    known = copy.copy(container)
    if not isinstance(container, (set, bytearray)):
        for key, value in container.items() if isinstance(container, dict) else enumerate(container):
            if isinstance(value, (Tensor, np.ndarray)):
                known[key] = _Same(value)
    return known


def _restore(container: Any, known: Any) -> None:
    def original(value: Any) -> Any:
        return value.value if type(value) is _Same else value

    if isinstance(container, dict):
        items = [(k, container.get(k) if type(v) is _Anything else original(v)) for k, v in known.items()]
        for key in [key for key in container if key not in known]:
            del container[key]
        container.update(items)
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(map(original, known))


class _Contents:
    """What some owners hold now, in a form that is quick to compare. It does not refer to the wrapped module."""

    def __init__(self, owners: Iterable[Owner], root: nn.Module) -> None:
        self.instances: list[Any] = []
        self.root: dict | None = None
        containers: list[Any] = []
        self._buffers: list[Tensor] = []
        for owner in owners:
            containers += owner.containers
            self._buffers += owner.buffers
            if owner.instance is root:
                self.root = self._attributes(root) | {patching.BEHAVIOUR: _Anything()}
            else:
                self.instances.append(owner.instance)
        self._dicts, self._root_id = [*map(vars, self.instances)], id(vars(root))
        self._empty = [container for container in containers if not container]
        self._live = [*self._dicts, *filter(None, containers)]
        self._known = [*map(self._attributes, self.instances), *map(_comparable, filter(None, containers))]
        self._ordered = [container for container in containers if type(container) is dict and len(container) > 1]
        self._keys = [*itertools.chain(*self._ordered)]
        self._places = self._places_now()

    @staticmethod
    def _attributes(instance: Any) -> dict:
        ours = vars(instance).keys() & {patching.CACHE, FORWARD_COUNTER}
        return _comparable(vars(instance)) | dict.fromkeys(ours, _Anything())

    def _places_now(self) -> list:
        return [*map(Tensor.data_ptr, self._buffers), *map(_placement, self._buffers)]

    def is_current(self, root: nn.Module) -> bool:
        try:
            return (
                (self.root is None or (id(vars(root)) == self._root_id and self.root == vars(root)))
                and not any(self._empty)
                and self._known == self._live
                and all(map(operator.is_, map(vars, self.instances), self._dicts))
                and self._keys == [*itertools.chain(*self._ordered)]
                and (not self._buffers or self._places == self._places_now())
            )
        except Exception:  # something with an `==` of its own has taken a value's place
            return False

    def restore(self, root: nn.Module, allowed: Any) -> None:
        """Put back the containers that `allowed` accepts."""
        pairs = [*zip(self._live, self._known), *((container, type(container)()) for container in self._empty)]
        for container, known in pairs + ([(vars(root), self.root)] if self.root is not None else []):
            if allowed(container):
                _restore(container, known)


class Structure:
    """The part of a module that stays the same from call to call. It lives on the module, and calls hold it weakly."""

    def __init__(self, module: nn.Module, history: History, earlier: "Structure | None") -> None:
        self.module, self.written = weakref.ref(module), len(history.written)
        self.is_valid = True
        self._changing: set[int] = set() if earlier is None else earlier._changing  # owners, by id
        self._changed_once: set[int] = set() if earlier is None else earlier._changed_once
        postponed = set(self._changing)
        while True:
            walk = Walk(Found(history, resident=True), module)
            walk.postponed = dict.fromkeys(postponed)
            walk.describe(module, "")
            if not (more := {id(owner.instance) for owner in walk.owners if not owner.is_comparable}):
                break
            postponed |= more
        self.found, self.states, self.generators, self.obstacle = (
            walk.found,
            walk.states,
            walk.generators,
            walk.obstacle,
        )
        self.known = walk.seen
        listed = [item for item in walk.postponed.values() if item is not None]
        self._postponed = [(None if instance is module else instance, place) for instance, place in listed]
        self._all = _Contents(walk.owners, module)
        self._each = [(id(owner.instance), _Contents([owner], module)) for owner in walk.owners]

    @classmethod
    def of(cls, module: nn.Module, history: History) -> "Structure":
        cache = patching.cache_of(module)
        known = cache.get(cls)
        if known is not None and known.is_valid and known.written == len(history.written):
            if known._all.is_current(module):
                return known
            changed = known._changed(module)  # such as by `eval()`, which need not happen again
            known._changing |= changed & known._changed_once
            known._changed_once = changed
        structure = cache[cls] = cls(module, history, known)
        return structure

    def describe_the_rest(self, module: nn.Module, walk: Walk) -> None:
        for instance, place in self._postponed:
            walk.resume(module if instance is None else instance, place)

    def is_current(self) -> bool:
        return (module := self.module()) is not None and self._all.is_current(module)

    def _changed(self, module: nn.Module) -> set[int]:
        return {key for key, contents in self._each if not contents.is_current(module)}

    def invalidate(self, module: nn.Module) -> None:
        """Forward has changed it, and will again."""
        self._changing |= self._changed(module)
        self.is_valid = False

    def restore(self, *, modules_only: bool) -> None:
        """Undo what a replay did and its forward did not. `modules_only` leaves lists and objects to other threads."""
        if (module := self.module()) is None:
            return
        own = set()
        for part in (module, *self._all.instances):
            if isinstance(part, nn.Module):
                state = vars(part)
                own.update(map(id, (state, *_compat.module_tables(state), *_compat.hook_tables(state))))
        for _, contents in self._each:
            if not contents.is_current(module):
                contents.restore(module, lambda container: not modules_only or id(container) in own)
