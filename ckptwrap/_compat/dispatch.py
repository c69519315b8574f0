"""Operators, and the modes that intercept them."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_C: Any = torch._C

no_dispatch_modes = _C._DisableTorchDispatch
no_function_modes = _C.DisableTorchFunction
no_autocast = _C._DisableAutocast


class DispatchMode(TorchDispatchMode):
    """A mode under which compiled code stays compiled, so that it gives the same bits as without the mode."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # it doubles the cost per operator; regions already run under `never_compiled`


def schema(func: Any) -> Any:
    """None for a higher-order operator."""
    return getattr(func, "_schema", None)


def reroutes_operators() -> bool:
    """Whether autocast or a function mode, such as a default device, is on."""
    return _C._is_any_autocast_enabled() or _C._len_torch_function_stack()


def direct_call(func: Any) -> Callable[..., Any]:
    """An operator without its Python wrapper."""
    return func._op if type(func) is torch._ops.OpOverload else func


def without_subclass_functions() -> AbstractContextManager:
    return torch._C.DisableTorchFunctionSubclass()


def flops_of(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    from torch.utils import flop_counter

    packet = getattr(func, "overloadpacket", None)
    name = getattr(packet, "__name__", "")
    if name.startswith("_scaled_dot_product") and "backward" not in name and not args[0].is_nested:
        query, key, value = args[:3]  # torch has no formula for the CPU's, and 2.11 refuses grouped heads
        return int(2 * math.prod(query.shape[:-1]) * key.shape[-2] * (key.shape[-1] + value.shape[-1]))
    formula = flop_counter.flop_registry.get(packet)
    try:
        return 0 if formula is None else int(formula(*args, **kwargs, out_val=result))
    except (AssertionError, RuntimeError, TypeError, ValueError):  # shapes that the formula does not foresee
        return 0


below_autograd = _C._AutoDispatchBelowADInplaceOrView
