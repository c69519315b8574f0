"""Looks up torch's private names so that one that is gone costs the feature that uses it, and not the import.

A name that is there is bound to torch's own object. Many are called for each operator, where a layer in between would
show in the step's time.
"""

import pkgutil
from typing import Any

import torch

from ckptwrap.errors import CheckpointError


def private(name: str, fallback: Any = None) -> Any:
    """torch's object of this name, as in "torch._C:_len_torch_function_stack", or else `fallback`.

    Without one it is a class that raises when it is called, or when a subclass is.
    """
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return _missing(name.replace(":", ".")) if fallback is None else fallback


def exists(*names: str) -> bool:
    absent = object()
    return all(private(name, absent) is not absent for name in names)


def _missing(name: str) -> type:
    class Missing:
        def __new__(cls, *_: Any, **__: Any) -> Any:
            raise CheckpointError(
                f"this feature needs {name}, which torch {torch.__version__} does not have. "
                "Upgrade ckptwrap, or install an earlier torch."
            )

    return Missing
