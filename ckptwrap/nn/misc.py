"""Stands in for `fairscale.nn.misc`, the wrapper's older home."""

import warnings
from typing import Any

from ckptwrap import wrapper

__all__ = ["checkpoint_wrapper"]  # noqa: F822


def __getattr__(name: str) -> Any:
    if name != "checkpoint_wrapper":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    warnings.warn("import checkpoint_wrapper from ckptwrap, not ckptwrap.nn.misc", DeprecationWarning, stacklevel=2)
    return wrapper.checkpoint_wrapper
