"""Counts what an unwrapped call saves for backward."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ckptwrap import _compat
from ckptwrap.engine import messages

_version = _compat.unchecked_version


@_compat.skipped_by_compiler
def call_counting_saves(name: str, function: Callable, args: tuple, kwargs: dict[str, Any]) -> tuple[Any, int]:
    """Call `function`, and return its result and the number of elements that autograd saved. Nothing is dropped."""
    counts: list[int] = []

    def pack(tensor: Tensor) -> tuple[Tensor, int, str]:
        counts.append(tensor.numel())
        # Detached: an output held by its own node is a cycle that the collector cannot see.
        return tensor if tensor.is_leaf else tensor.detach(), _version(tensor), name

    try:
        _compat.push_saved_tensor_hooks(pack, _unpack)
        return function(*args, **kwargs), sum(counts)
    finally:
        _compat.pop_saved_tensor_hooks()


@_compat.skipped_by_compiler
def _unpack(saved: tuple[Tensor, int, str]) -> Tensor:
    tensor, version, name = saved
    if _version(tensor) != version:
        raise messages.saved_tensor_changed(f"'{name}'")
    return tensor
