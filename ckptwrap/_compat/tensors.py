"""Private calls for tensors: their versions, their storages, and the parts of subclasses."""

import ctypes
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ckptwrap._compat.binding import private

_C: Any = torch._C
_Uninitialized = private("torch.nn.parameter:UninitializedTensorMixin")

tree_leaves = private("torch.utils._pytree:tree_leaves")
tree_map_only = private("torch.utils._pytree:tree_map_only")


def version(tensor: Tensor) -> int:
    """A tensor's count of in-place changes. It is 0 for an inference tensor, which keeps no count."""
    try:
        return tensor._version
    except RuntimeError:
        return 0


_version_of = operator.attrgetter("_version")


def versions(tensors: list[Tensor]) -> list[int]:
    try:
        return [*map(_version_of, tensors)]
    except RuntimeError:
        return [*map(version, tensors)]


def set_versions(tensors: list[Tensor], versions: list[int]) -> None:
    _C._autograd._unsafe_set_version_counter(tensors, versions)


def has_own_memory(cls: Any) -> bool:
    """Whether operators run on this subclass's storage as on any tensor's, and not on other tensors behind it."""
    return cls.__torch_dispatch__ is Tensor.__torch_dispatch__ and not issubclass(cls, _Uninitialized)


unchecked_version = _version_of  # raises for an inference tensor, which autograd never saves


def base(tensor: Tensor) -> Tensor:
    viewed = tensor._base
    return tensor if viewed is None else viewed


def inner_tensors(tensor: Any) -> list[Tensor]:
    """The tensors that a wrapper subclass, such as a DTensor, is made of, or else the tensor itself."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [inner for part in parts if isinstance(part, Tensor) for inner in inner_tensors(part)]


@functools.lru_cache(maxsize=256)
def _window_maker(nbytes: int) -> Callable[[int], Any]:
    return (ctypes.c_char * nbytes).from_address


def window_on(tensor: Tensor) -> Any:
    """The bytes of a contiguous CPU tensor, without an operator or a copy. Valid while the tensor lives."""
    return _window_maker(tensor.nbytes)(tensor.data_ptr())


is_zero_tensor = operator.methodcaller("_is_zerotensor")  # forward-mode AD's zeros have no memory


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
    tensor = make(cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device)
    _C._set_throw_on_mutable_data_ptr(tensor)  # or an extension's kernel would be given a null pointer
    return tensor


def tensors_on(storage: torch.UntypedStorage) -> int:
    return int(_C._storage_Use_Count(storage._cdata)) - 1


JAGGED_VALUES = "_values"


def with_offsets_of(jagged: Tensor) -> Callable[[Any], Tensor]:
    """A function that gives another jagged tensor this one's offsets, since torch tells lengths apart by identity."""
    parts, assemble = flatten_subclass(jagged)
    del parts[JAGGED_VALUES]
    return lambda other: assemble({**parts, JAGGED_VALUES: other._values.detach()})


# This numbers a tensor's storage while the storage lives. Unlike `untyped_storage()`, it makes no Python object.
storage_address = private("torch._C:_storage_address")
address_of_storage = operator.attrgetter("_cdata")


def give_storage(tensor: Tensor, storage: torch.UntypedStorage) -> None:
    """Put a tensor that had no memory on this storage, unseen by autograd and by the tensor's class."""
    with _C.DisableTorchFunction(), _C._DisableTorchDispatch(), _C._AutoDispatchBelowADInplaceOrView():
        tensor.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def is_batched(tensor: Any) -> bool:
    """Whether the tensor stands for a batch of tensors, under `torch.vmap` or `is_grads_batched`."""
    functorch = _C._functorch
    return isinstance(tensor, Tensor) and (
        functorch.is_legacy_batchedtensor(tensor) or functorch.is_batchedtensor(tensor)
    )
