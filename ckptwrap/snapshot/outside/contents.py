"""Reads and writes each kind of mutable thing as a dict, so that one rule can rewind them all."""

import collections
import threading
import types
import weakref
from typing import Any

import numpy as np

from ckptwrap.snapshot.outside.scope import MISSING, CodeScope, write_item
from ckptwrap.snapshot.walk import ATOMS

Items = dict[Any, Any]

_LONGEST_LIST = 256  # a longer one is a log, of which only the growth is followed


class Contents:
    """What one mutable thing held on entry, by key. A subclass says how that kind of thing is read and written.

    It does not hold the thing itself, in which forward may store a result, and so close a cycle through the graph.
    """

    def __init__(self, live: Any) -> None:
        self.identity = id(live)
        self.cls: Any = type(live)
        self.items: Items = {}
        self.written: set[Any] = set()  # the keys that forward changed

    def read(self, live: Any) -> Items:
        return dict(live)

    def write(self, live: Any, items: Items) -> None:
        if [*(present := self.read(live))] != [*items]:
            live.clear()
            present = {}
        for key in [key for key in items if _differs(present.get(key, MISSING), items[key])]:
            live[key] = items[key]

    def stand_in(self) -> Any:
        """An empty one, for when the original has left its place. MISSING if none will do."""
        return self.cls()

    def is_counter(self, key: Any) -> bool:
        return False

    def merged(self, present: Items, on_entry: Items, at_the_end: Items, keys: set[Any]) -> Items:
        """`present`, with the changes to these keys that a replay made to `on_entry`."""
        result = dict(present)
        for key in keys:
            now, before, after = (items.get(key, MISSING) for items in (present, on_entry, at_the_end))
            write_item(result, key, now + after - before if type(now) is type(before) is type(after) is int else after)
        return result


class VariableContents(Contents):
    """A scope's variables."""

    def __init__(self, scope: CodeScope) -> None:
        super().__init__(None)
        self._scope = scope

    def read(self, live: Any) -> Items:
        return {key: variable.read() for key, variable in self._scope.variables.items()}

    def write(self, live: Any, items: Items) -> None:
        for key, variable in self._scope.variables.items():
            if _differs(variable.read(), value := items.get(key, MISSING)):
                variable.write(value)

    def is_counter(self, key: Any) -> bool:
        return type(self.items[key]) is int and self._scope.variables[key].name in self._scope.counters


class DictContents(Contents):
    """A dict of one of the standard library's types."""

    def __init__(self, live: dict) -> None:
        super().__init__(live)
        self._setup = (live.default_factory,) if isinstance(live, collections.defaultdict) else ()

    def stand_in(self) -> Any:
        return self.cls(*self._setup)


class SetContents(Contents):
    """A set."""

    def read(self, live: Any) -> Items:
        return dict.fromkeys(live)

    def write(self, live: Any, items: Items) -> None:
        live.intersection_update(items)
        live.update(items)


class SequenceContents(Contents):
    """A list or deque, or of a long list only what is appended. A tuple can only hold things that change."""

    def __init__(self, live: Any) -> None:
        super().__init__(live)
        self._start = len(live) if len(live) > _LONGEST_LIST and type(live) is list else 0
        self._setup = ((), live.maxlen) if isinstance(live, collections.deque) else ()
        self._tuple = live if isinstance(live, tuple) else None

    def read(self, live: Any) -> Items:
        self._start = min(self._start, len(live))
        return dict(enumerate(live[self._start :] if self._start else live))

    def write(self, live: Any, items: Items) -> None:
        if type(live) is list:
            live[self._start :] = items.values()
        elif self._tuple is None:
            live.clear()
            live.extend(items.values())

    def stand_in(self) -> Any:
        return self._tuple or (MISSING if self._start else self.cls(*self._setup))

    def merged(self, present: Items, on_entry: Items, at_the_end: Items, keys: set[Any]) -> Items:
        if not keys.isdisjoint(on_entry):
            return present if changed_keys(present, on_entry) else at_the_end
        return dict(enumerate([*present.values(), *(at_the_end[key] for key in sorted(keys))]))


class ArrayContents(Contents):
    """A small NumPy array."""

    def __init__(self, live: np.ndarray) -> None:
        super().__init__(live)
        self._shape, self._dtype = live.shape, live.dtype

    def read(self, live: Any) -> Items:
        return {0: live.tobytes()}

    def write(self, live: Any, items: Items) -> None:
        live[...] = np.frombuffer(items[0], self._dtype).reshape(self._shape)

    def stand_in(self) -> Any:
        return np.zeros(self._shape, self._dtype)


class ObjectContents(Contents):
    """Those of an object's attributes that the code names. Of a `threading.local`, those of the present thread."""

    def __init__(self, live: Any, names: set[str]) -> None:
        super().__init__(live)
        self._names, self._original = names, weakref.ref(live) if self.cls.__weakrefoffset__ else None

    def read(self, live: Any) -> Items:
        return {name: value for name, value in [*vars(live).items()] if name in self._names}

    def write(self, live: Any, items: Items) -> None:
        for name in changed_keys(self.read(live), items):
            write_item(vars(live), name, items.get(name, MISSING))

    def stand_in(self) -> Any:
        if self._original is not None and (original := self._original()) is not None:
            return original
        if hasattr(self.cls, "__del__") or issubclass(self.cls, threading.local):
            return MISSING
        return (types.SimpleNamespace if issubclass(self.cls, types.SimpleNamespace) else object).__new__(self.cls)


OF_CONTAINERS: dict[type, type[Contents]] = {
    **dict.fromkeys((dict, collections.OrderedDict, collections.defaultdict, collections.Counter), DictContents),
    **dict.fromkeys((list, collections.deque, tuple), SequenceContents),
    set: SetContents,
}


def _differs(first: Any, second: Any) -> bool:
    return first is not second and not (type(first) is type(second) and type(first) in ATOMS and first == second)


def changed_keys(before: Items, after: Items) -> set[Any]:
    changed = {
        key for key, value in before.items() if (now := after.get(key, MISSING)) is not value and _differs(value, now)
    }
    return changed if len(after) == len(before) and not changed else changed | (after.keys() - before.keys())
