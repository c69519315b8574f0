"""Sorts classes by what a snapshot can do with their instances."""

import collections
import dataclasses
import enum
import functools
import io
import sys
import threading
import types
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ckptwrap.snapshot import generators

ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, type, range, slice, torch.dtype, torch.device, torch.Size}
)
METHODS = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
CONTAINERS = (collections.OrderedDict, collections.defaultdict, dict, list, collections.deque)
_BASES = (*CONTAINERS, tuple, set)

# Locks, loggers, process groups and FSDP's bookkeeping belong to more than this call.
_SHARED_PACKAGES = (sys.stdlib_module_names | {"torch", "fairscale", "ckptwrap"}) - {"argparse", "collections"}
_DATA_MODULES = ("torch.distributions", "torch.quasirandom")


def is_shared_package(module_name: str) -> bool:
    return module_name.partition(".")[0] in _SHARED_PACKAGES


def base_of(cls: Any) -> Any:
    """The built-in container that a class derives from, or None."""
    return next(filter(_BASES.__contains__, cls.__mro__), None)


def is_data(cls: type) -> bool:
    """Whether an instance is a number, a string, a container, a tensor or a generator."""
    return cls in ATOMS or issubclass(cls, (*_BASES, Tensor, np.ndarray, *generators.EXPLICIT_TYPES))


def is_iterator(cls: type) -> bool:
    """Whether an instance is an iterator that cannot be rewound through its attributes. Files do not count."""
    is_rewindable = is_plain(cls) and not hasattr(cls, "__del__")
    return hasattr(cls, "__next__") and not (is_rewindable or issubclass(cls, io.IOBase))


def is_for_loading(cls: type) -> bool:
    """Whether the class is a part of torch's data loading, and so may hold a generator or an iterator."""
    return str(cls.__module__).startswith("torch.utils.data")


def is_source(cls: type) -> bool:
    """Whether an instance is a generator or an iterator, or is made to hold either."""
    return issubclass(cls, generators.EXPLICIT_TYPES) or is_iterator(cls) or is_for_loading(cls)


def has_own_attributes(cls: Any) -> bool:
    """Whether an instance's attributes are its state, which is then the user's own."""
    return is_plain(cls) or issubclass(cls, threading.local)


@functools.lru_cache(maxsize=1024)
def is_plain(cls: Any) -> bool:
    """Whether an instance is nothing but its attributes, and only this call's concern."""
    if issubclass(cls, types.SimpleNamespace):
        return True
    module = str(cls.__module__)
    is_data = module.startswith(_DATA_MODULES) or (module == "types" and dataclasses.is_dataclass(cls))
    if (is_shared_package(module) and not is_data) or issubclass(cls, (enum.Enum, type)):
        return False
    try:
        object.__new__(cls)
    except TypeError:  # part of the class is written in C
        return False
    return True
