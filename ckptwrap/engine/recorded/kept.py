"""Notes how a recorded call's kept results were made, so that they can still be dropped when memory runs short."""

import weakref
from typing import Any

from torch import Tensor

from ckptwrap import _compat
from ckptwrap.engine.recorded.layouts import layout_of
from ckptwrap.engine.recorded.templates import Template
from ckptwrap.engine.recorded.values import Value
from ckptwrap.snapshot import memory

_ref, _version = weakref.ref, _compat.unchecked_version


# A template; for each slot a weak reference to its value, or a weight and its version, or None; its place in forward.
_KeptCall = tuple[Template, list[Any], int]


class KeptResults:
    """The torch calls of one region that have kept results.

    Their values are referred to weakly, so no memory is held. A result can be dropped if backward needs its inputs
    anyway, as backward does for products and for attention.
    """

    def __init__(self) -> None:
        self._calls: list[_KeptCall] = []
        self.unsafe: set[weakref.ref] = set()  # storages whose writes their versions may not show

    def note(self, template: Template, slots: list[Value | None], tensors: list[Tensor], order: int) -> None:
        again = template.without_keeping
        if again is None or (again.settings and not again.settings.is_in_force()):
            return
        known: list[Any] = [value and _ref(value) for value in slots]
        for slot in template.sources:
            if known[slot] is None:
                known[slot] = tensors[slot].detach(), _version(tensors[slot])  # a weight's `.data` may be replaced
        self._calls.append((template, known, order))

    def drop(self, weights: list[weakref.ref]) -> int:
        """Drop the results that can be recomputed, and return their bytes. Adds the storages now read to `weights`."""
        return sum(self._drop(own.without_keeping, slots, order, weights) for own, slots, order in self._calls)

    def _drop(self, again: Any, known_slots: list[Any], order: int, weights: list[weakref.ref]) -> int:
        values = [_weight(*known) if type(known) is tuple else known and known() for known in known_slots]
        made = [slot for _, slots in again.recomputed for slot in slots]
        kept = [value for slot in made if (value := values[slot]) is not None and value.operator is None]
        sources = [values[slot] for step, _ in again.recomputed for slot in step.reads if slot not in made]
        if not (kept and all(map(self._is_unchanged, (*kept, *sources)))):
            return 0
        storages = [value.tensor.untyped_storage() for value in kept]
        if any(_compat.tensors_on(storage) > 1 for storage in storages):  # dropping them would free nothing
            return 0
        for position, (operator, slots) in enumerate(again.recomputed):
            reads = [values[slot] for slot in operator.reads]
            for read in reads:
                read.readers += 1
            for slot in slots:
                value = values[slot] = values[slot] or Value()
                value.operator, value.reads, value.tensor, value.version = operator, reads, None, None
                value.order = order + position / len(again.recomputed)
            for slot in slots:
                values[slot].siblings = {other: _ref(values[other]) for other in slots}
        weights += [key for value in sources if not value.is_activation for key in memory.storages_of(value.tensor)]
        return sum(storage.nbytes() for storage in storages)

    def _is_unchanged(self, value: Value | None) -> bool:
        if value is None or value.operator is not None:
            return value is not None
        if value.tensor is None or value.has_changed():
            return False
        return self.unsafe.isdisjoint(memory.storages_of(value.tensor))


def _weight(tensor: Tensor, version: int) -> Value:
    value = Value()
    value.tensor, value.layout, value.version, value.is_activation = tensor, layout_of(tensor), version, False
    return value
