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
from ckptwrap.snapshot import loans
from ckptwrap.snapshot.history import History
from ckptwrap.snapshot.objects import FORWARD_COUNTER
from ckptwrap.snapshot.settings import call
from ckptwrap.snapshot.tensors import Found
from ckptwrap.snapshot.walk import Owner, Walk

_OURS = {patching.BEHAVIOUR, patching.CACHE, FORWARD_COUNTER}
_HOOK_TABLES = set(_compat.HOOK_TABLES)
_placement = operator.attrgetter("shape", "requires_grad")


class _Same:
    """Equal to one object only, in place of a tensor or array, whose own `==` computes."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return other is self.value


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
        items = [(key, original(value)) for key, value in known.items()]
        for key in [key for key in container if key not in known]:
            del container[key]
        container.update(items)
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(map(original, known))


class _Contents:
    """What some owners hold now, in a form that is quick to compare. It does not refer to the wrapped module."""

    def __init__(self, owners: Iterable[Owner], root: nn.Module) -> None:
        self._instances: list[Any] = []
        self._has_root = False
        containers: list[Any] = []
        self._buffers: list[Tensor] = []
        for owner in owners:
            containers += owner.containers
            self._buffers += owner.buffers
            if owner.instance is root:
                self._has_root = True
            else:
                self._instances.append(owner.instance)
        self._dicts, self._root_id = [*map(vars, self._instances)], id(vars(root))
        dicts = [*self._dicts, vars(root)] if self._has_root else self._dicts
        self._attributes = [_comparable({k: v for k, v in own.items() if k not in _OURS}) for own in dicts]
        self._behaviours = [(own, own[patching.BEHAVIOUR]) for own in self._dicts if patching.BEHAVIOUR in own]
        # Most of a module's attributes are empty tables for hooks, and only a new hook can fill one.
        self._hooks = [own[name] for own in dicts for name in own.keys() & _HOOK_TABLES if not own[name]]
        self._hooks_registered, self._hooked = _compat.hooks_registered(), [*map(_is_hooked, dicts)]
        names = [
            [k for k, v in own.items() if k not in _compat.MODULE_INTERNALS or _is_filled(v)]
            for own in self._attributes
        ]
        self._getters = [operator.itemgetter(*own) if own else _nothing for own in names]
        self._values = [getter(own) for getter, own in zip(self._getters, self._attributes)]
        self._sizes = [*map(len, dicts)]
        self._is_lent = loans.any_in_force()
        unused = set(map(id, self._hooks))
        self._empty = [container for container in containers if not container and id(container) not in unused]
        self._filled = [container for container in containers if container]
        self._known = [*map(_comparable, self._filled)]
        self._ordered = [container for container in containers if type(container) is dict and len(container) > 1]
        self._keys = [*itertools.chain(*self._ordered)]
        self._places = self._places_now()

    def _places_now(self) -> list:
        return [*map(Tensor.data_ptr, self._buffers), *map(_placement, self._buffers)]

    def is_current(self, root: nn.Module) -> bool:
        dicts = [*self._dicts, vars(root)] if self._has_root else self._dicts
        if self._is_lent or loans.any_in_force():
            is_own = all(map(operator.is_, map(vars, self._instances), dicts))
            if not is_own or (self._has_root and id(dicts[-1]) != self._root_id):
                return False
        if self._hooks_registered != (registered := _compat.hooks_registered()):
            if any(self._hooks) or [*map(_is_hooked, dicts)] != self._hooked:
                return False
            self._hooks_registered = registered
        try:
            return (
                self._sizes == [*map(len, dicts)]
                and self._values == [*map(call, self._getters, dicts)]
                and all(own[patching.BEHAVIOUR] is behaviour for own, behaviour in self._behaviours)
                and not any(self._empty)
                and self._known == self._filled
                and self._keys == [*itertools.chain(*self._ordered)]
                and (not self._buffers or self._places == self._places_now())
            )
        except Exception:  # an attribute is gone, or something with an `==` of its own has taken its place
            return False

    def restore(self, root: nn.Module, *, modules_only: bool) -> None:
        """For one owner."""
        (instance,) = self._instances or [root]
        if isinstance(instance, nn.Module):
            tables = set(map(id, (*_compat.module_tables(vars(instance)), *_compat.hook_tables(vars(instance)))))
        elif modules_only:
            return
        own = vars(instance)
        _restore(own, {**self._attributes[0], **{name: own[name] for name in own.keys() & _OURS}})
        emptied = ((container, type(container)()) for container in (*self._empty, *self._hooks))
        for container, known in (*zip(self._filled, self._known), *emptied):
            if not modules_only or id(container) in tables:
                _restore(container, known)


def _nothing(_: dict) -> None:
    return None


def _is_filled(value: Any) -> bool:
    return isinstance(value, dict) and bool(value)


def _is_hooked(attributes: dict) -> bool:
    return any(map(attributes.get, _compat.HOOK_TABLES))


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
        for _, contents in self._each:
            if not contents.is_current(module):
                contents.restore(module, modules_only=modules_only)
