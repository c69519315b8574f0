"""The private torch calls that offload needs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def version_of(tensor: Tensor) -> int:
    return tensor._version


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that `tensor` is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def negated_view(tensor: Tensor) -> Tensor:
    return torch._neg_view(tensor)


def is_wrapper_subclass(tensor: Tensor) -> bool:
    return hasattr(tensor, "__tensor_flatten__") and hasattr(tensor, "__tensor_unflatten__")


def flatten_subclass(tensor: Any) -> tuple[dict[str, Any], Callable[[dict[str, Any]], Tensor]]:
    """The parts of a wrapper subclass, and a function that puts them together without holding `tensor`."""
    names, context = tensor.__tensor_flatten__()
    unflatten, shape, strides = type(tensor).__tensor_unflatten__, tensor.shape, tensor.stride()
    return {name: getattr(tensor, name) for name in names}, lambda parts: unflatten(parts, context, shape, strides)


def after_collective(tensor: Any) -> Tensor:
    """The finished result of an asynchronous collective. Any other tensor is returned as it is."""
    return tensor.trigger_wait() if type(tensor).__name__ == "AsyncCollectiveTensor" else tensor
