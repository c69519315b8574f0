"""The attributes, globals and closures that exist before a dry run, noted so that they can be put back."""

import functools
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from ckptwrap.snapshot.holders import MISSING, SEQUENCES, entries_of, restore
from ckptwrap.snapshot.outside.scope import is_installed

_MOST_ITEMS = 10_000  # a longer container is taken for data, and left out


def _is_the_users(module_name: Any) -> bool:
    module = sys.modules.get(module_name) if isinstance(module_name, str) else None
    file = vars(module).get("__file__") if issubclass(type(module), types.ModuleType) else None
    return module_name == "__main__" or (isinstance(file, str) and not is_installed(module_name))


def _is_short(container: Any) -> bool:
    return (dict.__len__(container) if isinstance(container, dict) else len(container)) <= _MOST_ITEMS


class Namespace:
    """One object's attributes, one file's globals or one closure, with the containers in it, as they are now.

    A namespace is put back as a whole, since a cached table and the length that it was made for belong together.
    """

    def __init__(self, owner: Any, holders: Iterable[Any], seen: set[int]) -> None:
        self.owner, self.others = owner, list[Any]()  # `others` are the values that are not containers
        self._holders: list[tuple[Any, dict[Any, Any]]] = []
        pending = [*holders]
        while pending:
            self._holders.append((holder := pending.pop(), contents := entries_of(holder)))
            values = [value for key, value in contents.items() if not (type(key) is str and key.startswith("__"))]
            while values:
                kind = type(value := values.pop())
                if kind is tuple:
                    values += value[:_MOST_ITEMS]
                elif not issubclass(kind, (dict, *SEQUENCES)):
                    self.others.append(value)
                elif id(value) not in seen and value is not sys.modules and _is_short(value):
                    seen.add(id(value))
                    pending.append(value)

    def changes(self) -> list[tuple[Any, Any]]:
        """Each value that has since been put into a holder, with that holder. A removed entry has the value None."""
        return [(holder, value) for holder, before in self._holders for value in _new_values(holder, before)]

    def put_back(self) -> None:
        for holder, before in self._holders:
            if _new_values(holder, before):
                restore(holder, before)


def _new_values(holder: Any, before: dict[Any, Any]) -> list[Any]:
    now = entries_of(holder)
    new = [value for key, value in now.items() if before.get(key, MISSING) is not value]
    return [*new, None] if len(now) < len(before) else new


def namespaces_around(build: Callable[..., Any], modules: list[nn.Module]) -> list[Namespace]:
    """The namespaces of these modules, of the user's own files, and of all that they and `build` reach."""
    files = [module for name, module in [*sys.modules.items()] if _is_the_users(name)]
    pending: list[Any] = [build, *files, *modules]
    is_the_users = functools.cache(_is_the_users)
    found: list[Namespace] = []
    seen: set[int] = set()
    while pending:
        kind = type(value := pending.pop())
        if id(value) in seen:
            continue
        holders: list[Any] = []
        if kind is types.FunctionType:
            if value is build or is_the_users(value.__module__):
                holders = [vars(value), *(value.__closure__ or ())]
        elif kind is functools.partial:
            pending += [value.func, *value.args, *value.keywords.values()]
        elif kind is types.MethodType:
            pending += [value.__func__, value.__self__]
        elif issubclass(kind, type):
            holders = [value] * is_the_users(value.__module__)
        elif issubclass(kind, types.ModuleType):
            holders = [vars(value)] * is_the_users(vars(value).get("__name__"))
        elif issubclass(kind, (nn.Module, torch.optim.Optimizer, types.SimpleNamespace)) or is_the_users(
            kind.__module__
        ):
            holders = [vars(value)] if kind.__dictoffset__ else []
        if holders:
            seen.add(id(value))
            found.append(namespace := Namespace(value, holders, seen))
            pending += namespace.others
            namespace.others = []
    return found
