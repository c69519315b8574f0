"""The attributes, globals and closures that exist before a dry run, noted so that they can be put back."""

import collections
import functools
import site
import sys
import sysconfig
import types
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

_MOST_ITEMS = 10_000  # a longer container is taken for data, and left out
_SEQUENCES = (list, set, collections.deque)
_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_NOT_THE_USERS = (*_INSTALLED, str(Path(__file__).parents[2] / "_")[:-1])
_MISSING = object()


def _is_the_users(module_name: Any) -> bool:
    module = sys.modules.get(module_name) if isinstance(module_name, str) else None
    file = vars(module).get("__file__") if issubclass(type(module), types.ModuleType) else None
    return module_name == "__main__" or (isinstance(file, str) and not file.startswith(_NOT_THE_USERS))


def _contents(holder: Any) -> dict[Any, Any]:
    """A dict's or class's entries by key, a sequence's by position, and a cell's under None."""
    if isinstance(holder, types.CellType):
        try:
            return {None: holder.cell_contents}
        except ValueError:
            return {}
    if isinstance(holder, _SEQUENCES):
        return dict(enumerate([*holder]))
    return dict(vars(holder) if isinstance(holder, type) else dict.items(holder))  # a lazy mapping stays asleep


def _is_short(container: Any) -> bool:
    return (dict.__len__(container) if isinstance(container, dict) else len(container)) <= _MOST_ITEMS


def _put_back(holder: Any, contents: dict[Any, Any]) -> None:
    if isinstance(holder, _SEQUENCES):
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(contents.values())
        return
    if isinstance(holder, types.CellType):
        put = lambda _, value: setattr(holder, "cell_contents", value)  # noqa: E731
        remove = lambda _: delattr(holder, "cell_contents")  # noqa: E731
    elif isinstance(holder, type):
        put, remove = functools.partial(setattr, holder), functools.partial(delattr, holder)
    else:
        put, remove = holder.__setitem__, holder.__delitem__
    now = _contents(holder)
    for key in now.keys() - contents.keys():
        remove(key)
    for key, value in contents.items():
        if now.get(key, _MISSING) is not value:
            put(key, value)


class Namespace:
    """One object's attributes, one file's globals or one closure, with the containers in it, as they are now.

    It is put back as a whole, since a cached table and the length that it was made for belong together.
    """

    def __init__(self, owner: Any, holders: Iterable[Any], seen: set[int]) -> None:
        self.owner, self.others = owner, list[Any]()  # `others` are the values that are not containers
        self._holders: list[tuple[Any, dict[Any, Any]]] = []
        pending = [*holders]
        while pending:
            self._holders.append((holder := pending.pop(), contents := _contents(holder)))
            values = [value for key, value in contents.items() if not (type(key) is str and key.startswith("__"))]
            while values:
                kind = type(value := values.pop())
                if kind is tuple:
                    values += value[:_MOST_ITEMS]
                elif not issubclass(kind, (dict, *_SEQUENCES)):
                    self.others.append(value)
                elif id(value) not in seen and value is not sys.modules and _is_short(value):
                    seen.add(id(value))
                    pending.append(value)

    def changes(self) -> list[tuple[Any, Any]]:
        """Each holder with a value that has been put into it since. That of a removed entry is None."""
        found = []
        for holder, before in self._holders:
            if now := _contents(holder):
                found += [(holder, value) for key, value in now.items() if before.get(key, _MISSING) is not value]
            found += [(holder, None)] * (len(now) < len(before))
        return found

    def put_back(self) -> None:
        for holder in {id(holder): holder for holder, _ in self.changes()}.values():
            _put_back(holder, next(before for own, before in self._holders if own is holder))


def namespaces_around(build: Callable[..., Any], modules: list[nn.Module]) -> list[Namespace]:
    """Those of these modules, of the user's own files, and of the objects and functions that they and `build` reach."""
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
