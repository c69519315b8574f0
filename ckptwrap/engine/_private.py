"""Private calls into torch and the interpreter that only the engine makes."""

import ctypes
import functools
import operator
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ckptwrap import _compat

_C: Any = torch._C

compiler_callback = _C._dynamo.eval_frame.get_eval_frame_callback  # None unless `torch.compile` is watching frames
set_grad_enabled = _C._set_grad_enabled
fastpath_enabled = functools.partial(getattr, torch.backends.mha, "_is_fastpath_enabled")
hook_tables = operator.itemgetter(*_compat.HOOK_TABLES)


def direct_apply(function: Any) -> Callable[..., Any]:
    """`function.apply` without its preparations for `torch.func`, under which no region runs."""
    return super(torch.autograd.Function, function).apply


def direct_call(func: Any) -> Callable[..., Any]:
    """An operator without its Python wrapper."""
    return func._op if type(func) is torch._ops.OpOverload else func


def submodules(module: nn.Module) -> dict[str, Any]:
    return module._modules


def has_subclass_weights(module: nn.Module) -> bool:
    """Whether a parameter, such as a DTensor, is made of other tensors."""
    for weight in module._parameters.values():
        if type(weight) is not nn.Parameter and hasattr(weight, "__tensor_flatten__"):
            return True
    return False


def parametrization_cache() -> dict | None:
    """What `parametrize.cached()` holds, or None outside it."""
    return parametrize._cache if parametrize._cache_enabled else None


def swap_parametrization_cache(depth: int, cache: dict) -> tuple[int, dict]:
    earlier = parametrize._cache_enabled, parametrize._cache
    parametrize._cache_enabled, parametrize._cache = depth, cache
    return earlier


def host_bytes(tensor: Tensor) -> bytes:
    """The contents of a contiguous CPU tensor, read without an operator."""
    return (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()).raw


# Asking a global generator for its state costs more than all the rest of a small region, so the memory that holds
# the state is compared first.


def _window(instance: object, cls: type) -> Any:
    size = cls.__basicsize__ - object.__basicsize__
    return (ctypes.c_char * size).from_address(id(instance) + object.__basicsize__)


_PYTHON: Any = random._inst
_PYTHON_MEMORY = _window(_PYTHON, random.Random.__mro__[1])
_NUMPY: Any = np.random.mtrand._rand
_NUMPY_MEMORY = _window(_NUMPY, type(_NUMPY))
_NUMPY_BITS = _NUMPY._bit_generator
_MERSENNE_MEMORY = (
    (ctypes.c_char * (624 * 4 + 4)).from_address(_NUMPY_BITS.ctypes.state_address)
    if type(_NUMPY_BITS) is np.random.MT19937
    else None
)


def python_random_fingerprint() -> object:
    return _PYTHON_MEMORY.raw, _PYTHON.gauss_next


def numpy_random_fingerprint() -> object:
    if _MERSENNE_MEMORY is None or _NUMPY._bit_generator is not _NUMPY_BITS:
        return object()  # equal to nothing
    return _NUMPY_MEMORY.raw, _MERSENNE_MEMORY.raw
