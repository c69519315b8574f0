"""Descriptions of containers and objects as they were at one moment, from which a replay gets its own.

A blueprint holds no mutable original. One that did would close a cycle through the autograd graph, which no
collector can see, as soon as forward stored a result in it: a key-value cache, an auxiliary loss.
"""

import collections
import copy
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor


class Node:
    """Stands for a value that cannot simply be held. Anything else in a blueprint stands for itself."""

    __slots__ = ()

    def make(self, build: "Build") -> Any:
        raise NotImplementedError


class Build:
    """One rebuilding of a blueprint. Leaving it throws away whatever was done to the result.

    It is an `ExitStack` cut down to what a replay needs, at a third of the cost.
    """

    def __init__(self, inputs: dict[Any, Tensor], is_replay: bool) -> None:
        self._undo: list[tuple[Callable, tuple | None]] = []  # None stands for the exception, if any
        self.inputs, self.is_replay = inputs, is_replay
        self.made: dict[Node, Any] = {}
        self.storages: dict[int, Any] = {}  # the replay's copy of each copied storage
        self.originals: dict[int, Tensor] = {}  # the buffer behind each of those

    def __enter__(self) -> "Build":
        return self

    def __exit__(self, *error: Any) -> None:
        try:
            while self._undo:
                undo, args = self._undo.pop()
                undo(*(error if args is None else args))
        finally:
            if self._undo:
                self.__exit__(*error)

    def callback(self, undo: Callable, *args: Any) -> None:
        self._undo.append((undo, args))

    def enter_context(self, context: AbstractContextManager) -> None:
        context.__enter__()
        self._undo.append((context.__exit__, None))

    def __call__(self, value: Any) -> Any:
        if not isinstance(value, Node):
            return value
        if (made := self.made.get(value)) is None:
            made = self.made[value] = value.make(self)
        return made

    def fill(self, target: Any, described: dict) -> Any:
        for key, value in described.items():
            target[key] = self(value) if isinstance(value, Node) else value
        return target


class Flat(Node):
    """A container with nothing in it to describe."""

    __slots__ = ("contents",)

    def __init__(self, container: Any) -> None:
        self.contents = container.copy()

    def make(self, build: Build) -> Any:
        return self.contents.copy()


class Position(Node):
    """An iterator over a sequence or a count, where it stood."""

    __slots__ = ("iterator",)

    def __init__(self, iterator: Any) -> None:
        self.iterator = copy.copy(iterator)

    def make(self, build: Build) -> Any:
        return copy.copy(self.iterator)


class Tuple(Node):
    __slots__ = ("cls", "items")

    def __init__(self, cls: type, items: list) -> None:
        self.cls, self.items = cls, items

    def make(self, build: Build) -> Any:
        items = [build(item) for item in self.items]
        try:
            return tuple.__new__(self.cls, items)
        except TypeError:  # a struct sequence, such as the result of `topk`
            return self.cls(items)


class Container(Node):
    """A list, deque or dict, or a subclass. Built past the subclass's own methods, which may check or convert."""

    __slots__ = ("attributes", "base", "cls", "contents", "setup")

    def __init__(self, container: Any, base: type) -> None:
        self.cls, self.base = type(container), base
        self.setup: tuple = ()
        if base is collections.deque:
            self.setup = (), container.maxlen
        elif base is collections.defaultdict:
            self.setup = (container.default_factory,)
        self.contents: Any = ()
        self.attributes: dict = {}

    def make(self, build: Build) -> Any:
        base: Any = self.base
        made = build.made[self] = base.__new__(self.cls)
        base.__init__(made, *self.setup)
        if isinstance(self.contents, dict):
            for key, value in self.contents.items():
                base.__setitem__(made, key, build(value))
        else:
            base.extend(made, map(build, self.contents))
        if self.attributes:
            build.fill(vars(made), self.attributes)
        return made


class Copy(Node):
    """An object whose attributes cannot be exchanged in one step, so the replay gets another object."""

    __slots__ = ("attributes", "blank", "cls")

    def __init__(self, cls: type, blank: Any) -> None:
        self.cls, self.blank = cls, blank
        self.attributes: dict = {}

    def make(self, build: Build) -> Any:
        made = build.made[self] = self.blank.__new__(self.cls)
        for name, value in self.attributes.items():
            self.blank.__setattr__(made, name, build(value))
        return made


class Instance(Node):
    """An object that keeps its identity: hooks, closures and tables may refer to it. It is lent other attributes."""

    __slots__ = ("attributes", "cls", "reference")

    def __init__(self, instance: object) -> None:
        self.cls, self.reference = type(instance), weakref.ref(instance)
        self.attributes: dict = {}

    def make(self, build: Build) -> Any:
        instance = self.reference()
        if instance is None:
            instance = object.__new__(self.cls)
        build.made[self] = instance
        lend(instance, self.rebuild(instance, build), build)
        return instance

    def rebuild(self, instance: Any, build: Build) -> dict:
        return build.fill({}, self.attributes)


# Per object, its own attributes and then those on loan. Replays on several threads end in any order.
_loans: dict[int, list[dict]] = {}
_loans_lock = threading.RLock()


def lend(instance: Any, attributes: dict, build: Build) -> None:
    with _loans_lock:
        _loans.setdefault(id(instance), [instance.__dict__]).append(attributes)
        build.callback(_take_back, instance, attributes)
        object.__setattr__(instance, "__dict__", attributes)


def _take_back(instance: object, attributes: dict) -> None:
    with _loans_lock:
        stack = _loans.pop(id(instance))
        if len(stack) == 2:
            stack.pop()
        else:
            stack = _loans[id(instance)] = [lent for lent in stack if lent is not attributes]
        object.__setattr__(instance, "__dict__", stack[-1])
