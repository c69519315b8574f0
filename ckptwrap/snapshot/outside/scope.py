"""Finds the variables outside a module that its code names: globals, closure variables and class attributes.

The search starts at `forward` and at the hooks, and follows the names in their bytecode to other functions. It stays
out of torch and the standard library. In other installed packages it reads only the files that define the modules and
hooks themselves, since the rest of a package's globals are its caches and registries.
"""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from ckptwrap import _compat
from ckptwrap.snapshot import walk

MISSING: Any = object()  # the value of a variable that is not assigned

_BOUND = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
_DESCRIPTORS = (staticmethod, classmethod, property, functools.cached_property)
_CODE = (
    types.FunctionType,
    functools.partial,
    torch.jit.ScriptFunction,
    type,
    types.ModuleType,
    *_BOUND,
    *_DESCRIPTORS,
)


class Variable(NamedTuple):
    """A place outside a module and its arguments from which forward can get a value."""

    name: str
    read: Callable[[], Any]
    write: Callable[[Any], Any]
    is_users: bool  # named by code outside installed packages, so that the objects in it are followed too


class CodeScope:
    """The variables that some classes' methods and some functions name, and what else their code shows.

    `roots` are functions, and objects to look into by name. `entered` is the module being called, if any.
    """

    def __init__(self, classes: set[type], roots: list[Any], entered: nn.Module | None) -> None:
        self.classes, self.roots = classes, roots
        self.variables: dict[Hashable, Variable] = {}
        self.uses = _compat.NameUses(attributes={"forward", "__call__"})
        self.has_torchscript = False
        self.enclosing: set[int] = set()  # by id, the modules in variables that hold the entered one
        self._entered, self._seen = entered, set[int]()
        self._owners: list[tuple[Any, set[str]]] = []  # of attributes, each with the names that have been looked up
        homes = [base.__module__ for cls in classes for base in cls.__mro__] + [*map(_home_of, roots)]
        self._homes = {home for home in homes if not walk.is_shared_package(home)}
        for cls in sorted(classes, key=str):
            self._follow(cls, cls.__name__, is_users=True)
        self._add_constants(roots, "an attribute", True)
        while self._look_up_new_names():
            pass
        self.counters = self.uses.incremented - self.uses.computed_with
        del self._entered, self._seen, self._owners

    def _reads(self, home: str) -> bool:
        return home in self._homes or not (walk.is_shared_package(home) or _is_installed(home))

    def _follow(self, value: Any, name: str, *, is_users: bool) -> None:
        """Read the code that `value` leads to."""
        cls: Any = type(value)
        if (cls in walk.ATOMS and cls is not type) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        self.has_torchscript |= issubclass(cls, (torch.jit.ScriptFunction, torch.jit.ScriptModule))
        if cls is types.FunctionType:
            self._follow_function(value)
        elif issubclass(cls, type):
            self._follow_class(value)
        elif issubclass(cls, _DESCRIPTORS):
            for inner in (getattr(value, field, None) for field in ("__func__", "fget", "fset", "func")):
                self._follow(inner, name, is_users=is_users)
        elif issubclass(cls, functools.partial):
            is_users = not _is_installed(_home_of(value))
            self._add_constants([value.func, *value.args, *value.keywords.values()], name, is_users)
        elif issubclass(cls, _BOUND):
            self._follow(getattr(value, "__func__", None), name, is_users=is_users)
            self._add_constants([value.__self__], name, is_users and not _is_installed(_home_of(value)))
        elif issubclass(cls, types.ModuleType):
            if self._reads(value.__name__):
                self._owners.append((value, set()))
        elif issubclass(cls, nn.Module):
            self._follow_module(value)
        elif is_users and walk.has_own_attributes(cls):
            self._follow(cls, name, is_users=True)
            self._owners.append((value, set()))

    def _follow_function(self, function: types.FunctionType) -> None:
        self._follow(vars(function).get("__wrapped__"), function.__name__, is_users=True)
        namespace, home = function.__globals__, _home_of(function)
        if not self._reads(home):
            return
        code, is_users = function.__code__, not _is_installed(home)
        uses = _compat.name_uses(code)
        exposed, writes_local_data = set(self.uses.data_exposed), self.uses.writes_local_data
        self.uses.add(uses)
        if not is_users:  # peft's and bitsandbytes' layers can reach such writes, on paths that training does not take
            self.uses.data_exposed, self.uses.writes_local_data = exposed, writes_local_data
        for name in sorted(uses.globals):
            if name in namespace or name in uses.assigned:
                self._add_item(namespace, name, is_users)
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            read, write = functools.partial(_read_cell, cell), functools.partial(_write_cell, cell)
            self._add(id(cell), Variable(name, read, write, is_users))
        defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
        self._add_constants(defaults, function.__name__, is_users)

    def _follow_class(self, cls: type) -> None:
        self.has_torchscript |= issubclass(cls, torch.jit.ScriptModule)
        if self._reads(cls.__module__):
            self._owners.append((cls, set()))
        elif (code := getattr(vars(cls).get("forward"), "__code__", None)) is not None:
            self.uses.attributes.update(code.co_names)  # a subclass may override the methods that it calls
        for base in cls.__bases__:
            self._follow(base, cls.__name__, is_users=True)

    def _follow_module(self, module: nn.Module) -> None:
        parts = list(module.modules())
        if any(part is self._entered for part in parts[1:]):
            self.enclosing.add(id(module))
        elif module is not self._entered:
            for part in parts:
                for value in (type(part), *_compat.forward_hooks(part)):
                    self._follow(value, "a hook", is_users=True)

    def _look_up_new_names(self) -> bool:
        """Look for the attributes that the code names in each class, Python module and object. False if none is new."""
        has_found = False
        for owner, known in self._owners:
            for name in sorted((vars(owner).keys() & self.uses.attributes) - known):
                known.add(name)
                has_found = True
                if isinstance(owner, type):
                    read = functools.partial(vars(owner).get, name, MISSING)
                    write = functools.partial(_write_class_attribute, owner, name)
                    is_users = not _is_installed(owner.__module__)
                    if is_users or not _is_a_default(owner, read()):
                        self._add((id(owner), name), Variable(name, read, write, is_users))
                elif isinstance(owner, types.ModuleType):
                    self._add_item(vars(owner), name, not _is_installed(owner.__name__))
                else:  # its attributes are found anew on each call, through the variable that holds it
                    self._follow(vars(owner)[name], name, is_users=True)
        return has_found

    def _add_item(self, namespace: dict[str, Any], name: str, is_users: bool) -> None:
        read, write = functools.partial(namespace.get, name, MISSING), functools.partial(write_item, namespace, name)
        self._add((id(namespace), name), Variable(name, read, write, is_users))

    def _add_constants(self, values: Iterable[Any], name: str, is_users: bool) -> None:
        """For what a function carries along. Those cannot be assigned, but their contents can change."""
        for value in values:
            if type(value) not in walk.ATOMS or type(value) is type:
                read = functools.partial(_itself, value)
                self._add(id(value), Variable(name, read, _itself, is_users))

    def _add(self, key: Hashable, variable: Variable) -> None:
        if key in self.variables or (variable.name.startswith("__") and variable.name != "__call__"):
            return
        value = variable.read()
        is_code = isinstance(value, _CODE) and variable.name not in self.uses.assigned
        if not is_code and (variable.is_users or walk.is_data(type(value)) or value is MISSING):
            self.variables[key] = variable
        self._follow(value, variable.name, is_users=variable.is_users)


def _home_of(function: Any) -> str:
    """The name of the Python module that defines a function."""
    while isinstance(function, (functools.partial, types.MethodType)):
        function = function.func if isinstance(function, functools.partial) else function.__func__
    return str(getattr(function, "__globals__", {}).get("__name__"))


@functools.lru_cache(maxsize=4096)
def _is_installed(home: str) -> bool:
    path = getattr(sys.modules.get(home), "__file__", None) or ""
    return walk.is_shared_package(home) or "site-packages" in path or "dist-packages" in path


def _is_a_default(cls: type, value: Any) -> bool:
    """Whether a class attribute of an installed package is a flag or a default setting, which stays as it is."""
    return (
        value is None
        or isinstance(value, (bool, str))
        or (walk.is_data(type(value)) and not issubclass(cls, nn.Module))
    )


def _itself(value: Any) -> Any:
    return value


def _read_cell(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _write_cell(cell: types.CellType, value: Any) -> None:
    if value is MISSING:
        del cell.cell_contents
    else:
        cell.cell_contents = value


def write_item(mapping: Any, key: Any, value: Any) -> None:
    if value is MISSING:
        mapping.pop(key, None)
    else:
        mapping[key] = value


def _write_class_attribute(cls: type, name: str, value: Any) -> None:
    if value is MISSING:
        with contextlib.suppress(AttributeError):
            type.__delattr__(cls, name)
    else:
        type.__setattr__(cls, name, value)
