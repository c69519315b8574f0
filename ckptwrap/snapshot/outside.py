"""The values of a scope's variables on entry to a call, and how a replay gets them back.

Unlike a module's own containers, these are rewound in place, since other code may hold them under other names. What
the replay repeats of forward's changes is thrown away. Any other change that is made meanwhile stays: it comes from
another thread, or from code that asks `is_recomputing()`.
"""

import collections
import threading
import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np
from torch import Tensor, nn

from ckptwrap import _compat
from ckptwrap.snapshot import memory, walk
from ckptwrap.snapshot.history import History
from ckptwrap.snapshot.nodes import Node, Rewind
from ckptwrap.snapshot.scope import MISSING, CodeScope, write_item
from ckptwrap.snapshot.tensors import StandIn
from ckptwrap.snapshot.walk import ATOMS, Walk

Items = dict[Any, Any]

_LONGEST_LIST = 256  # a longer one is a log, of which only the growth is followed
_MOST_ITEMS = 1024  # a larger dict or set is a table, and is left alone
_DEEPEST = 6


class _Contents:
    """What one mutable thing held on entry, by key. A subclass says how that kind of thing is read and written.

    It does not hold the thing itself, in which forward may store a result, and so close a cycle through the graph.
    """

    def __init__(self, live: Any) -> None:
        self.identity, self.cls = id(live), type(live)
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


class _Variables(_Contents):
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


class _Dict(_Contents):
    """A dict of one of the standard library's types."""

    def __init__(self, live: dict) -> None:
        super().__init__(live)
        self._setup = (live.default_factory,) if isinstance(live, collections.defaultdict) else ()

    def stand_in(self) -> Any:
        return self.cls(*self._setup)


class _Set(_Contents):
    """A set."""

    def read(self, live: Any) -> Items:
        return dict.fromkeys(live)

    def write(self, live: Any, items: Items) -> None:
        live.intersection_update(items)
        live.update(items)


class _Sequence(_Contents):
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
            return present if _changed_keys(present, on_entry) else at_the_end
        return dict(enumerate([*present.values(), *(at_the_end[key] for key in sorted(keys))]))


class _Array(_Contents):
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


class _Attributes(_Contents):
    """Those of an object's attributes that the code names. Of a `threading.local`, those of the present thread."""

    def __init__(self, live: Any, names: set[str]) -> None:
        super().__init__(live)
        self._names, self._original = names, weakref.ref(live) if self.cls.__weakrefoffset__ else None

    def read(self, live: Any) -> Items:
        return {name: value for name, value in [*vars(live).items()] if name in self._names}

    def write(self, live: Any, items: Items) -> None:
        for name in _changed_keys(self.read(live), items):
            write_item(vars(live), name, items.get(name, MISSING))

    def stand_in(self) -> Any:
        if self._original is not None and (original := self._original()) is not None:
            return original
        base = next(base for base in reversed(self.cls.__mro__[:-1]) if hasattr(base, "__new__"))
        is_plain = not hasattr(self.cls, "__del__")
        return (base if base.__module__ in ("types", "_thread") else object).__new__(self.cls) if is_plain else MISSING


class _Activation(StandIn):
    """A tensor with a history, which is held without it."""

    __slots__ = ("_original",)

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor)
        self._original = weakref.ref(tensor)

    def make(self, rewind: Rewind) -> Tensor:
        return super().make(rewind) if (original := self._original()) is None else original


_CONTAINERS: dict[type, type[_Contents]] = {
    **dict.fromkeys((dict, collections.OrderedDict, collections.defaultdict, collections.Counter), _Dict),
    **dict.fromkeys((list, collections.deque, tuple), _Sequence),
    set: _Set,
}


def _differs(first: Any, second: Any) -> bool:
    return first is not second and not (type(first) is type(second) and type(first) in ATOMS and first == second)


def _changed_keys(before: Items, after: Items) -> set[Any]:
    changed = {
        key for key, value in before.items() if (now := after.get(key, MISSING)) is not value and _differs(value, now)
    }
    return changed if len(after) == len(before) and not changed else changed | (after.keys() - before.keys())


def _is_set_up(before: Any, after: Any) -> bool:
    """Whether a variable's change looks like the mark of work that is done once, such as registering an operator."""
    return (before is None or before is False or before is MISSING) and (after is True or not walk.is_data(type(after)))


class _ChangedByOthers(threading.local):
    """What has changed during a replay of this backward but not in its forward, and so is rewound no more."""

    backward = -1
    keys: set[Hashable] = set()  # noqa: RUF012

    def now(self) -> set[Hashable]:
        if (backward := _compat.backward_id()) != self.backward or backward == -1:
            self.backward, self.keys = backward, set()
        return self.keys


_changed_by_others = _ChangedByOthers()


class OutsideState:
    """A scope's variables as they are now. The modules, generators and small tensors in them go to `described`."""

    def __init__(self, scope: CodeScope, described: Walk, history: History | None) -> None:
        self._scope, self._walk, self._history = scope, described, history
        self._seen: dict[int, Any] = {}
        self._during_forward: list[tuple[_Contents, Any, Items]] = []  # each with its original and what that held
        self._tensors: list[tuple[Hashable, Tensor, int]] = []
        self._during_replay: list[tuple[_Contents, Any, Items]] = []
        self._variables = self._note(_Variables(scope), None, (), True)
        del self._walk, self._seen

    def _note(self, contents: _Contents, live: Any, path: tuple, is_users: bool) -> _Contents:
        self._seen[id(live)] = contents
        contents.items = items = contents.read(live)
        self._during_forward.append((contents, live, items))
        if not ATOMS.issuperset(map(type, items.values())):
            contents.items = held = {}
            for key, value in items.items():
                variable = None if path else self._scope.variables[key]
                name = variable.name if variable else key if type(key) is str else None
                held[key] = self._hold(value, (*path, name), variable.is_users if variable else is_users)
        return contents

    def _hold(self, value: Any, path: tuple, is_users: bool) -> Any:
        cls: type = type(value)
        if cls in ATOMS or len(path) > _DEEPEST:
            return value
        if (known := self._seen.get(id(value))) is not None:
            return known
        if (kind := _CONTAINERS.get(cls)) is not None:
            is_followed = len(value) <= _MOST_ITEMS or cls in (list, collections.deque)
            is_constant = cls is tuple and ATOMS.issuperset(map(type, value))
            return self._note(kind(value), value, path, is_users) if is_followed and not is_constant else value
        if issubclass(cls, Tensor):
            return self._hold_tensor(value, path)
        if cls is np.ndarray:
            is_followed = value.nbytes <= memory.SMALL_BYTES and value.flags.writeable and not value.dtype.hasobject
            return self._note(_Array(value), value, path, is_users) if is_followed else value
        is_module = issubclass(cls, nn.Module)
        if (is_module and is_users and id(value) not in self._scope.enclosing) or walk.is_source(cls):
            return self._walk.describe(value, path[0])
        if is_users and (is_module or walk.has_own_attributes(cls)) and not self._walk.has_described(value):
            return self._note(_Attributes(value, self._scope.uses.attributes), value, path, is_users)
        return value

    def _hold_tensor(self, tensor: Tensor, path: tuple) -> Any:
        if not memory.is_dense(tensor) or memory.is_weight(tensor):
            return tensor
        if tensor.grad_fn is not None:
            return _Activation(tensor)
        if not tensor.requires_grad:
            is_small = len(path) == 1 and memory.size_of(tensor) <= memory.SMALL_BYTES
            if self._history is None:  # a trial, which must undo its first write too
                is_copied = memory.size_of(tensor) <= memory.ALWAYS_AUDITED_BYTES
            elif not (is_copied := is_small or path in self._history.written):
                self._tensors.append((path, tensor, _compat.version(tensor)))
            if is_copied:
                self._walk.found.copy(tensor, path[0])
        return tensor

    def check_after_forward(self) -> bool:
        """Learn what forward changed. False if it overwrote a tensor that was not copied, or set something up."""
        assert self._history is not None
        variables, _, on_entry = self._during_forward[0]
        for contents, live, before in self._during_forward:
            contents.written = _changed_keys(before, contents.read(live))
        self._history.has_counters |= any(map(self._variables.is_counter, self._variables.written))
        overwritten = [path for path, tensor, version in self._tensors if _compat.version(tensor) != version]
        self._history.written.update(overwritten)
        self._during_forward, self._tensors = [], []
        set_up = frozenset(
            key for key in variables.written if _is_set_up(on_entry[key], self._scope.variables[key].read())
        )
        return (not set_up or self._history.has_seen(set_up)) and not overwritten

    def rewind(self, rewind: Rewind) -> None:
        rewind.on_close(self._during_replay.clear)
        self._bring_back(self._variables, None, rewind, {})

    def _bring_back(self, contents: _Contents, live: Any, rewind: Rewind, made: dict[_Contents, Any]) -> None:
        made[contents], present, wanted = live, contents.read(live), {}
        for key, held in contents.items.items():
            if isinstance(held, _Contents):
                if held not in made:
                    there = present.get(key, MISSING)
                    inner = there if id(there) == held.identity and type(there) is held.cls else held.stand_in()
                    if inner is MISSING:
                        made[held] = there
                    else:
                        self._bring_back(held, inner, rewind, made)
                held = made[held]
            wanted[key] = rewind(held) if isinstance(held, Node) else held
        if (ignored := _changed_by_others.now()) and not contents.written and contents.identity in ignored:
            wanted = present
        final = [present]
        rewind.on_close(_write_if_changed, contents, live, final)
        if _changed_keys(present, wanted):
            contents.write(live, wanted)
        if rewind.is_replay:
            self._during_replay.append((contents, live, wanted))
            rewind.on_close(_keep_other_changes, contents, live, present, wanted, final)

    def is_settled(self) -> bool:
        """In a replay: False while something is changed that forward left as it found it, and so will put back."""
        return all(
            _changed_keys(wanted, contents.read(live)) <= contents.written
            for contents, live, wanted in self._during_replay
        )


def _write_if_changed(contents: _Contents, live: Any, final: list[Items]) -> None:
    if _changed_keys(contents.read(live), final[-1]):
        contents.write(live, final[-1])


def _keep_other_changes(contents: _Contents, live: Any, present: Items, wanted: Items, final: list[Items]) -> None:
    at_the_end = contents.read(live)
    changed = _changed_keys(wanted, at_the_end)
    if (others := changed - contents.written) and not isinstance(contents, _Variables):
        _changed_by_others.now().add(contents.identity)
    # Counters and lists of weak references are how programs watch a replay.
    watching = {key for key in changed if contents.is_counter(key) or type(at_the_end.get(key)) is weakref.ref}
    if others or watching:
        final.append(contents.merged(present, wanted, at_the_end, others | watching))
