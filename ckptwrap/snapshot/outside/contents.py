"""Reads and writes each kind of mutable thing as a dict, so that one rule can rewind them all."""

import collections
import itertools
import operator
import threading
import types
import weakref
from typing import Any

import numpy as np

from ckptwrap.snapshot.holders import MISSING, blank_maker, write_entry
from ckptwrap.snapshot.kinds import ATOMS, base_of
from ckptwrap.snapshot.outside.scope import CodeScope, attributes_of

Items = dict[Any, Any]

_LONGEST_LIST, _LONGEST_LOG = 4096, 64  # of a longer list, only the end is followed
_END_OF_A_LIST, _END_OF_A_LOG = 64, 4


class Contents:
    """What one mutable thing held on entry, by key. A subclass says how that kind of thing is read and written.

    The thing itself is not held, since forward may store a result in it, and so close a cycle through the graph.
    """

    def __init__(self, live: Any) -> None:
        self.identity = id(live)
        self.cls: Any = type(live)
        self.items: Items = {}
        self.written: set[Any] = set()  # the keys that forward changed
        self.attributes: Contents | None = None  # a container's attributes, if its class is the user's

    def read(self, live: Any) -> Items:
        raise NotImplementedError

    def write(self, live: Any, items: Items) -> None:
        raise NotImplementedError

    def stand_in(self) -> Any:
        """An empty replacement, for when the original has left its place. MISSING if no replacement will do."""
        return MISSING

    def is_counter(self, key: Any) -> bool:
        return False

    def merged(self, present: Items, on_entry: Items, at_the_end: Items, keys: set[Any]) -> Items:
        """The items of `present`, with the changes that a replay made to these keys of `on_entry`."""
        result = dict(present)
        for key in keys:
            now, before, after = (items.get(key, MISSING) for items in (present, on_entry, at_the_end))
            write_entry(result, key, now + after - before if type(now) is type(before) is type(after) is int else after)
        return result


class VariableContents(Contents):
    """The values of a scope's variables."""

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


class ContainerContents(Contents):
    """The items of a container. They are read and written past a subclass's methods, which may check or convert."""

    def __init__(self, live: Any) -> None:
        super().__init__(live)
        self._base = base_of(self.cls)
        self._blank = blank_maker(live, self._base)

    def stand_in(self) -> Any:
        return self._blank()


class DictContents(ContainerContents):
    """The items of a dict."""

    def read(self, live: Any) -> Items:
        return dict(self._base.items(live))

    def write(self, live: Any, items: Items) -> None:
        if [*(present := self.read(live))] != [*items]:
            self._base.clear(live)
            present = {}
        for key in changed_keys(present, items) if present else items:
            self._base.__setitem__(live, key, items[key])


class SetContents(ContainerContents):
    """The members of a set."""

    def read(self, live: Any) -> Items:
        return dict.fromkeys(set.__iter__(live))

    def write(self, live: Any, items: Items) -> None:
        set.intersection_update(live, items)
        set.update(live, items)


class SequenceContents(ContainerContents):
    """The items of a tuple, list or deque, or only the last items of a long list."""

    def __init__(self, live: Any, is_log: bool) -> None:
        super().__init__(live)
        longest, end = (_LONGEST_LOG, _END_OF_A_LOG) if is_log else (_LONGEST_LIST, _END_OF_A_LIST)
        is_ring = getattr(live, "maxlen", None) is not None
        self._start = len(live) - end if len(live) > longest and not is_ring else 0
        self._tuple = live if self._base is tuple else None

    def read(self, live: Any) -> Items:
        self._start = start = min(self._start, len(live))
        if not start:
            return dict(enumerate([*self._base.__iter__(live)]))
        return dict(enumerate([*itertools.islice(reversed(live), len(live) - start)][::-1]))

    def write(self, live: Any, items: Items) -> None:
        if self._base is list:
            list.__setitem__(live, slice(self._start, None), items.values())
        elif self._tuple is None:
            for _ in range(len(live) - self._start):
                collections.deque.pop(live)
            collections.deque.extend(live, items.values())

    def stand_in(self) -> Any:
        return self._tuple if self._base is tuple else MISSING if self._start else super().stand_in()

    def merged(self, present: Items, on_entry: Items, at_the_end: Items, keys: set[Any]) -> Items:
        if not keys.isdisjoint(on_entry):
            return present if changed_keys(present, on_entry) else at_the_end
        return dict(enumerate([*present.values(), *(at_the_end[key] for key in sorted(keys))]))


class ArrayContents(Contents):
    """The bytes of a small NumPy array."""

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
    """The attributes of an object that the code names. A `threading.local` gives those of the present thread."""

    def __init__(self, live: Any, names: set[str]) -> None:
        super().__init__(live)
        self._names, self._original = names, weakref.ref(live) if self.cls.__weakrefoffset__ else None

    def read(self, live: Any) -> Items:
        return {name: value for name, value in attributes_of(live).items() if name in self._names}

    def write(self, live: Any, items: Items) -> None:
        for name in changed_keys(self.read(live), items):
            if not isinstance(getattr(self.cls, name, None), types.MemberDescriptorType):
                write_entry(vars(live), name, items.get(name, MISSING))
            elif name in items:
                object.__setattr__(live, name, items[name])
            else:
                object.__delattr__(live, name)

    def stand_in(self) -> Any:
        if self._original is not None and (original := self._original()) is not None:
            return original
        if hasattr(self.cls, "__del__") or issubclass(self.cls, threading.local):
            return MISSING
        return (types.SimpleNamespace if issubclass(self.cls, types.SimpleNamespace) else object).__new__(self.cls)


def _differs(first: Any, second: Any) -> bool:
    return first is not second and not (type(first) is type(second) and type(first) in ATOMS and first == second)


def changed_keys(before: Items, after: Items) -> set[Any]:
    if len(after) >= len(before) and all(map(operator.eq, before, added := iter(after))):  # the usual case, in C
        replaced = [*itertools.compress(before, map(operator.is_not, before.values(), after.values()))]
        return {
            *added,
            *(replaced if len(replaced) > _LONGEST_LOG else (k for k in replaced if _differs(before[k], after[k]))),
        }
    changed = {
        key for key, value in before.items() if (now := after.get(key, MISSING)) is not value and _differs(value, now)
    }
    return changed if len(after) == len(before) and not changed else changed | (after.keys() - before.keys())
