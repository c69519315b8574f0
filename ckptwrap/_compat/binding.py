"""Looks up torch's private names, so that a missing name breaks only the feature that uses it.

A name that exists is bound to torch's own object. Many are called for each operator, where a layer in between would
show in the step's time.
"""

import pkgutil
from typing import Any

import torch

from ckptwrap.errors import CheckpointError


def private(name: str, fallback: Any = None) -> Any:
    """torch's object of this name, as in "torch._C:_len_torch_function_stack", or else `fallback`.

    Without a fallback, the result is a class that raises an error when it or a subclass is called.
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
