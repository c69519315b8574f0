"""What earlier calls have shown about a module or function, so that later ones copy and check only what they must."""

import functools
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field


@dataclass
class Habits:
    audited: set[Hashable] = field(default_factory=set)  # what has been through the costly checks of a first call
    writes: set[Hashable] = field(default_factory=set)  # the tensors that forward changes in place
    fills_after_saving: bool = False  # then a replay cannot stop at its last save
    restless: bool = False  # then its modules need a blueprint; see `quiet`
    hides_writes: bool = False  # then its operators cannot be recorded


_known: dict[int, tuple[weakref.ref, Habits]] = {}


def _forget(key: int, _: weakref.ref, known: dict = _known) -> None:
    known.pop(key, None)


def habits_of(owner: object) -> Habits:
    key = id(owner)
    if (entry := _known.get(key)) is None:
        try:
            entry = _known[key] = weakref.ref(owner, functools.partial(_forget, key)), Habits()
        except TypeError:  # no weak references: every call is a first call
            return Habits()
    return entry[1]
