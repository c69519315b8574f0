"""Tensors and their subclasses."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C


def version(tensor: Tensor) -> int:
    """The count of in-place changes. Inference tensors have none, and cannot change outside inference mode."""
    try:
        return tensor._version
    except RuntimeError:
        return 0


def base(tensor: Tensor) -> Tensor:
    viewed = tensor._base
    return tensor if viewed is None else viewed


def inner_tensors(tensor: Any) -> list[Tensor]:
    """The tensors that a wrapper subclass, such as a DTensor, is made of, or else the tensor itself."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [inner for part in parts if isinstance(part, Tensor) for inner in inner_tensors(part)]


def version_and_base(tensor: Tensor) -> tuple[int, Tensor]:
    """For a tensor that autograd is saving, which is never an inference tensor."""
    base = tensor._base
    return tensor._version, tensor if base is None else base


def is_lent_out(tensor: Tensor) -> bool:
    """Whether NumPy or a buffer shares its memory, and can write it unseen."""
    return not tensor.untyped_storage().resizable()


@functools.cache
def _window_maker(nbytes: int) -> Callable[[int], Any]:
    return (ctypes.c_char * nbytes).from_address


def window_on(tensor: Tensor) -> Any:
    """The bytes of a contiguous CPU tensor, without an operator or a copy. Valid while the tensor lives."""
    return _window_maker(tensor.nbytes)(tensor.data_ptr())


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


def storageless(cls: type, like: Tensor, device: torch.device) -> Any:
    """An instance of the tensor subclass `cls` with the layout and dtype of `like`, and no memory."""
    make: Any = Tensor._make_wrapper_subclass
    return make(cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device)


def tensors_on(storage: torch.UntypedStorage) -> int:
    return int(_C._storage_Use_Count(storage._cdata)) - 1


_PYTHON_KEY = _C.DispatchKey.Python
