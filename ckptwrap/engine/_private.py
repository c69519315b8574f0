"""Private calls into torch and the interpreter that only the engine makes."""

import ctypes
import functools
import operator
import random
import types
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ckptwrap import _compat

_C: Any = torch._C
FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

compiler_callback = _C._dynamo.eval_frame.get_eval_frame_callback  # None unless `torch.compile` is watching frames
set_grad_enabled = _C._set_grad_enabled
push_saved_tensor_hooks = _C._autograd._push_saved_tensors_default_hooks
pop_saved_tensor_hooks = _C._autograd._pop_saved_tensors_default_hooks
_PYTHON_KEY = _C.DispatchKey.Python
fastpath_enabled = functools.partial(getattr, torch.backends.mha, "_is_fastpath_enabled")
module_tables = operator.itemgetter(*_compat.MODULE_TABLES)
hook_tables = operator.itemgetter(*_compat.HOOK_TABLES)


def _routers() -> tuple | None:
    if not (_C._len_torch_function_stack() or _GLOBAL_HOOKS[0] or _GLOBAL_HOOKS[1]):
        return None
    return tuple(read() for read, _ in _ROUTERS)


def _set_routers(values: tuple | None) -> None:
    for (_, write), value in zip(_ROUTERS, values or ((), (), ())):
        write(value)


_GLOBAL_HOOKS = nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks
_ROUTERS = _compat.routing_settings()[-3:]  # function modes and the two tables of global hooks, nearly always empty


def routing_settings() -> list[_compat.Setting]:
    return [*_compat.routing_settings()[:-3], (_routers, _set_routers)]


def reroutes_operators() -> bool:
    """Whether autocast or a function mode, such as a default device, is on."""
    return _C._is_any_autocast_enabled() or _C._len_torch_function_stack()


def version_and_base(tensor: Tensor) -> tuple[int, Tensor]:
    """For a tensor that autograd is saving, which is never an inference tensor."""
    base = tensor._base
    return tensor._version, tensor if base is None else base


def untraced(function: FunctionT) -> FunctionT:
    """Keep `torch.compile` out of a hook, and of the functions defined in it, at no cost per call.

    Hooks also fire inside compiled submodules, where a traced one would read tensor versions wrongly.
    """
    frames = _C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for code in (function.__code__, *function.__code__.co_consts):
        if isinstance(code, types.CodeType):
            frames.set_code_exec_strategy(code, skip)
    return function


def direct_apply(function: Any) -> Callable[..., Any]:
    """`function.apply` without its preparations for `torch.func`, under which no region runs."""
    return super(torch.autograd.Function, function).apply


def direct_call(func: Any) -> Callable[..., Any]:
    """An operator without its Python wrapper."""
    return func._op if type(func) is torch._ops.OpOverload else func


def recordable_children(module: nn.Module, is_entered: bool) -> dict[str, Any] | None:
    """None if calling it does more than its operators show, or a parameter, such as a DTensor, is made of tensors."""
    state = module.__dict__
    if not is_entered and (state.get("_compiled_call_impl") or _compat._class_runs_apart(type(module))):  # type: ignore[arg-type]
        return None
    for weight in state["_parameters"].values():
        if type(weight) is not nn.Parameter and weight is not None and _C._dispatch_keys(weight).has(_PYTHON_KEY):
            return None
    return state["_modules"]


def parametrization_cache() -> dict | None:
    """What `parametrize.cached()` holds, or None outside it."""
    return parametrize._cache if parametrize._cache_enabled else None


def swap_parametrization_cache(depth: int, cache: dict) -> tuple[int, dict]:
    earlier = parametrize._cache_enabled, parametrize._cache
    parametrize._cache_enabled, parametrize._cache = depth, cache
    return earlier


def is_lent_out(tensor: Tensor) -> bool:
    """Whether NumPy or a buffer shares its memory, and can write it unseen."""
    return not tensor.untyped_storage().resizable()


@functools.cache
def _window_maker(nbytes: int) -> Callable[[int], Any]:
    return (ctypes.c_char * nbytes).from_address


def window_on(tensor: Tensor) -> Any:
    """The bytes of a contiguous CPU tensor, without an operator or a copy. Valid while the tensor lives."""
    return _window_maker(tensor.nbytes)(tensor.data_ptr())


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


def interpreter_fingerprint(known: tuple | None) -> tuple:
    """`known` itself, if Python's and NumPy's global generators have not moved since it was taken."""
    if _MERSENNE_MEMORY is None or _NUMPY._bit_generator is not _NUMPY_BITS:
        return b"", b"", b"", object()  # equal to nothing
    if (
        known is not None
        and known[3] is _PYTHON.gauss_next
        and known[0].startswith(_PYTHON_MEMORY)  # compares without a copy
        and known[1].startswith(_NUMPY_MEMORY)
        and known[2].startswith(_MERSENNE_MEMORY)
    ):
        return known
    return _PYTHON_MEMORY.raw, _NUMPY_MEMORY.raw, _MERSENNE_MEMORY.raw, _PYTHON.gauss_next
