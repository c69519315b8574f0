"""The private torch calls that the chunked loss needs."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree


def storageless(cls: type, like: Tensor, device: torch.device) -> Any:
    """An instance of the tensor subclass `cls` with the layout and dtype of `like`, and no memory."""
    make: Any = Tensor._make_wrapper_subclass
    return make(cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device)


def never_compiled(function: Any) -> Any:
    """Like `torch.compiler.disable`, but imports the compiler only on the first call."""
    return torch._disable_dynamo(function)


def without_subclass_functions() -> AbstractContextManager:
    return torch._C.DisableTorchFunctionSubclass()


def without_dispatch() -> AbstractContextManager:
    return torch._C._DisableTorchDispatch()


def map_only(cls: type, function: Callable[[Any], Any], tree: Any) -> Any:
    return _pytree.tree_map_only(cls, function, tree)


def graph_is_retained() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def has_output_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._backward_hooks or module._backward_pre_hooks)
