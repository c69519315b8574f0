"""Where torch takes one tensor into another without asking its class: `.data`, `set_`, and the batches of `vmap`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C
_libraries: list[Any] = []  # a kernel is registered for as long as its library lives


def give_storage(tensor: Tensor, storage: torch.UntypedStorage) -> None:
    """Put a tensor that had no memory on this storage, unseen by autograd and by the tensor's class."""
    with _C.DisableTorchFunction(), _C._DisableTorchDispatch(), _C._AutoDispatchBelowADInplaceOrView():
        tensor.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


@functools.cache
def before_taking_storage(callback: Callable[[Tensor, Tensor], None]) -> None:
    """From now on, call this with both tensors before `target.data = source` and `target.set_(source, offset, size)`.

    These take the source's storage without asking its class, but each runs an operator first. The dispatch key that
    catches it lies above autograd on every device. Calls without a tensor subclass or a dispatch mode never meet it.
    """

    def kernel(operator: Any, target: Tensor, source: Tensor, *rest: Any) -> Any:
        callback(target, source)
        return operator._op_dk(_C.DispatchKey.CompositeImplicitAutograd, target, source, *rest)

    aten = torch.ops.aten
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    for operator in (aten._has_compatible_shallow_copy_type.default, aten.set_.source_Tensor_storage_offset):
        library.impl(operator, functools.partial(kernel, operator), "PythonTLSSnapshot")


def is_batched(tensor: Any) -> bool:
    """Whether it stands for several tensors: under `torch.vmap`, or the older one behind `is_grads_batched`."""
    functorch = _C._functorch
    return isinstance(tensor, Tensor) and (
        functorch.is_legacy_batchedtensor(tensor) or functorch.is_batchedtensor(tensor)
    )
