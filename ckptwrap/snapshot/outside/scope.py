"""Finds the variables outside a module that its code names: globals, closure variables and class attributes.

The search starts at `forward` and at the hooks, and follows the names in their bytecode to other functions. It stays
out of torch and the standard library. In other installed packages it reads only the files that define the modules and
hooks themselves, since the rest of a package's globals are its caches and registries.
"""

import functools
import operator
import sys
import traceback
import types
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from ckptwrap import _compat
from ckptwrap.snapshot import kinds
from ckptwrap.snapshot.holders import MISSING, read_cell, write_entry
from ckptwrap.snapshot.settings import call

MOST_FOLLOWED = 256  # in a larger container, the items are taken as they are

_DESCRIPTORS = (staticmethod, classmethod, property, functools.cached_property)
_CODE = (
    types.FunctionType,
    functools.partial,
    torch.jit.ScriptFunction,
    type,
    types.ModuleType,
    *kinds.METHODS,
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
    An int is a counter, which replays increase too, if no code in that module or the model around it uses its value.
    """

    def __init__(
        self, classes: set[type], roots: list[Any], entered: nn.Module | None, looks_around: bool = True
    ) -> None:
        self.classes = classes
        self.variables: dict[Hashable, Variable] = {}
        self.uses = _compat.NameUses(attributes={"forward", "__call__"})
        self.assigned: set[str] = set()  # the names assigned by code that forward is sure to reach
        self.has_torchscript = False
        self.enclosing: set[int] = set()  # the ids of modules in variables that contain the entered module
        self.known: set[Any] = set()  # the classes and the code objects that have been read
        self._readers: list[Callable[[], Any]] = []  # readers of the variables that hold the user's functions
        self._functions: list[Any] = []
        self._entered, self._seen = entered, set[int]()
        self._owners: list[tuple[Any, set[str]]] = []  # things with attributes, and the names already looked up
        homes = [base.__module__ for cls in classes for base in cls.__mro__] + [*map(_home_of, roots)]
        self._homes = {home for home in homes if not kinds.is_shared_package(home)}
        for cls in sorted(classes, key=str):
            self._follow(cls, cls.__name__, is_users=True)
        self._add_constants(roots, "an attribute", True)
        while self._look_up_new_names():
            pass
        del self._entered, self._seen, self._owners
        self.counters = self.uses.incremented - self._used_names()
        if self.counters and looks_around:
            self.counters -= _scope_of_model(entered)._used_names() | _scaled_by_callers()

    def _used_names(self) -> set[str]:
        """The names whose values can have an effect on what forward computes."""
        uses = self.uses
        return uses.computed_with | {name for name, target in uses.appended if target in uses.computed_with}

    def is_current(self) -> bool:
        """Whether each variable still holds the function whose code was read."""
        return not self._readers or all(map(operator.is_, map(call, self._readers), self._functions))

    def is_only_read_for_settings(self, name: str, module: nn.Module) -> bool:
        """Whether the code only takes plain attributes from the module in this variable, and never calls it."""
        read = [attribute for own, attribute in self.uses.accessed if own == name]
        return bool(read) and all(type(vars(module).get(attribute or "", MISSING)) in kinds.ATOMS for attribute in read)

    def _reads(self, home: str) -> bool:
        return home in self._homes or not (kinds.is_shared_package(home) or is_installed(home))

    def _follow(self, value: Any, name: str, *, is_users: bool) -> None:
        """Read the code that `value` leads to."""
        cls: Any = type(value)
        if (cls in kinds.ATOMS and cls is not type) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        self.has_torchscript |= issubclass(cls, (torch.jit.ScriptFunction, torch.jit.ScriptModule))
        if cls is types.FunctionType:
            self._follow_function(value)
        elif issubclass(cls, (dict, list, tuple)):
            items = dict.values(value) if isinstance(value, dict) else value
            assigned = self.assigned  # a container may as well hold another thread's jobs
            for item in [*items] if is_users and len(value) <= MOST_FOLLOWED else ():
                self._follow(item, name, is_users=True)
            self.assigned = assigned
        elif issubclass(cls, type):
            self._follow_class(value)
        elif issubclass(cls, _DESCRIPTORS):
            for inner in (getattr(value, field, None) for field in ("__func__", "fget", "fset", "func")):
                self._follow(inner, name, is_users=is_users)
        elif issubclass(cls, functools.partial):
            is_users = not is_installed(_home_of(value))
            self._add_constants([value.func, *value.args, *value.keywords.values()], name, is_users)
        elif issubclass(cls, kinds.METHODS):
            self._follow(getattr(value, "__func__", None), name, is_users=is_users)
            self._add_constants([value.__self__], name, is_users and not is_installed(_home_of(value)))
        elif issubclass(cls, types.ModuleType):
            if self._reads(value.__name__):
                self._owners.append((value, set()))
        elif issubclass(cls, nn.Module):
            self._follow_module(value)
        elif is_users and kinds.has_own_attributes(cls):
            self._follow(cls, name, is_users=True)
            self._owners.append((value, set()))

    def _follow_function(self, function: types.FunctionType) -> None:
        self.known.add(function.__code__)
        self._follow(vars(function).get("__wrapped__"), function.__name__, is_users=True)
        namespace, home = function.__globals__, _home_of(function)
        if not self._reads(home):
            return
        code, is_users = function.__code__, not is_installed(home)
        uses = _compat.name_uses(code)
        exposed, writes_local_data = set(self.uses.data_exposed), self.uses.writes_local_data
        self.uses.add(uses)
        self.assigned = self.assigned | uses.assigned
        is_entered = any(vars(cls).get("forward") is function for cls in type(self._entered).__mro__)
        if code.co_name != "forward" or not is_entered:
            self.uses.computed_with |= uses.returned  # its caller may compute with the result
        if is_users:
            self._owners.append((function, set()))
            for name in sorted(uses.imported):
                self._follow(sys.modules.get(name), name, is_users=True)
        if not is_users:  # peft's and bitsandbytes' layers can reach such writes, on paths that training does not take
            self.uses.data_exposed, self.uses.writes_local_data = exposed, writes_local_data
        for name in sorted(uses.globals):
            if name in namespace or name in uses.assigned:
                self._add_item(namespace, name, is_users)
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            read, write = functools.partial(read_cell, cell), functools.partial(write_entry, cell, None)
            self._add(id(cell), Variable(name, read, write, is_users))
        defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
        self._add_constants(defaults, function.__name__, is_users)

    def _follow_class(self, cls: type) -> None:
        self.known.add(cls)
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
        """Look for the attributes that the code names in each class, module and object. Returns whether any was new."""
        has_found = False
        for owner, known in self._owners:
            attributes = vars(owner) if isinstance(owner, _CODE) else attributes_of(owner)
            names = attributes.keys() & self.uses.attributes
            if isinstance(owner, type) and not is_installed(owner.__module__):  # the class may shadow a base's count
                names |= {name for name in self.uses.incremented if type(getattr(owner, name, None)) is int}
            for name in sorted(names - known):
                known.add(name)
                has_found = True
                if isinstance(owner, type):
                    read = functools.partial(vars(owner).get, name, MISSING)
                    write = functools.partial(write_entry, owner, name)
                    is_users = not is_installed(owner.__module__)
                    if is_users or not _is_a_default(owner, read()):
                        self._add((id(owner), name), Variable(name, read, write, is_users))
                elif isinstance(owner, types.ModuleType):
                    self._add_item(vars(owner), name, not is_installed(owner.__name__))
                elif isinstance(owner, types.FunctionType):
                    self._add_item(vars(owner), name, True)
                else:  # its attributes are found anew on each call, through the variable that holds it
                    self._follow(attributes[name], name, is_users=True)
        return has_found

    def _add_item(self, namespace: dict[str, Any], name: str, is_users: bool) -> None:
        read, write = functools.partial(namespace.get, name, MISSING), functools.partial(write_entry, namespace, name)
        self._add((id(namespace), name), Variable(name, read, write, is_users))

    def _add_constants(self, values: Iterable[Any], name: str, is_users: bool) -> None:
        """Add the values that a function carries along, which cannot be assigned but whose contents can change."""
        for value in values:
            if type(value) not in kinds.ATOMS or type(value) is type:
                read = functools.partial(_itself, value)
                self._add(id(value), Variable(name, read, _itself, is_users))

    def _add(self, key: Hashable, variable: Variable) -> None:
        if key in self.variables or (variable.name.startswith("__") and variable.name != "__call__"):
            return
        value = variable.read()
        is_code = isinstance(value, _CODE) and variable.name not in self.uses.assigned
        if not is_code and (variable.is_users or kinds.is_data(type(value)) or value is MISSING):
            self.variables[key] = variable
        elif variable.is_users and not isinstance(value, (type, types.ModuleType)):
            self._readers.append(variable.read)
            self._functions.append(value)
        self._follow(value, variable.name, is_users=variable.is_users)


def _scope_of_model(entered: nn.Module | None) -> CodeScope:
    """The scope of the whole model that is calling a module, with that module's own hooks."""
    roots = (root for root in (entered, _compat.outermost_module()) if root is not None)
    parts = [part for root in roots for part in root.modules()]
    hooks = [hook for part in parts for hook in _compat.forward_hooks(part)]
    return CodeScope(set(map(type, parts)), hooks, entered, looks_around=False)


def _scaled_by_callers() -> set[str]:
    """The names by which the user's loop or loss scales something. Comparing a count is not scaling."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    own = (frame.f_code for frame in frames if not is_installed(str(frame.f_globals.get("__name__"))))
    return {name for code in own for name in _compat.name_uses(code).scaled}


def attributes_of(instance: Any) -> dict[str, Any]:
    """A copy of an object's own attributes, those in slots included."""
    slots = _compat.slot_names(type(instance)) if hasattr(type(instance), "__slots__") else ()
    in_slots = {name: getattr(instance, name) for name in slots if hasattr(instance, name)}
    return {**getattr(instance, "__dict__", {}), **in_slots}


def _home_of(function: Any) -> str:
    """The name of the Python module that defines a function."""
    while isinstance(function, (functools.partial, types.MethodType)):
        function = function.func if isinstance(function, functools.partial) else function.__func__
    return str(getattr(function, "__globals__", {}).get("__name__"))


@functools.lru_cache(maxsize=4096)
def is_installed(home: str) -> bool:
    """Whether the Python module of this name is a library's, and not the user's own."""
    path = getattr(sys.modules.get(home), "__file__", None) or ""
    return kinds.is_shared_package(home) or "site-packages" in path or "dist-packages" in path


def _is_a_default(cls: type, value: Any) -> bool:
    """Whether a class attribute of an installed package is a flag or a default setting, which stays as it is."""
    return (
        value is None
        or isinstance(value, (bool, str))
        or (kinds.is_data(type(value)) and not issubclass(cls, nn.Module))
    )


def _itself(value: Any) -> Any:
    return value
