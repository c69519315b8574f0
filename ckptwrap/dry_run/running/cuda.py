"""The operators that torch would choose on a GPU, where they hold other memory than the CPU's."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ckptwrap import _compat
from ckptwrap.devices.cards import Gpu
from ckptwrap.dry_run.running import attention
from ckptwrap.dry_run.running.outcomes import mapped
from ckptwrap.engine import operators
from ckptwrap.snapshot.memory import tensor_arguments

_aten = torch.ops.aten

# Among the operators that only CUDA's autocast lists. The rest of those run in fp32.
_IN_HALF = ("conv", "_cell", "attention", "addmv", "addr", "mv", "einsum", "chain_matmul", "multi_dot")
_IN_WIDEST = (
    "addcdiv",
    "addcmul",
    "atan2",
    "bilinear",
    "cross",
    "dot",
    "vdot",
    "index_put",
    "tensordot",
    "scatter_add",
)
_RESULT_IN_FLOAT = ("softmax", "log_softmax", "sum", "cumsum", "cumprod", "linalg_vector_norm", "linalg_matrix_norm")


@functools.cache
def _autocast_lists() -> tuple[set[Any], set[Any]]:
    """The operators on CUDA's lists alone, and those on the CPU's alone."""
    on_gpu, on_cpu = _compat.autocast_operators("cuda"), _compat.autocast_operators("cpu")
    return on_gpu - on_cpu, on_cpu - on_gpu


def operators_that_differ() -> set[Any]:
    fused = {_aten.dropout.default, _aten.rms_norm.default, _aten.scaled_dot_product_attention.default}
    return fused.union(*_autocast_lists())


def run(gpu: Gpu, func: Any, args: tuple, kwargs: dict[str, Any], proceed: Callable[..., Any]) -> Any:
    """Run one of `operators_that_differ` as this card would."""
    if not all(tensor.is_cpu and not tensor.is_nested for tensor in tensor_arguments(args, {})):
        return proceed()
    if func is _aten.dropout.default:
        tensor, share, is_training = args
        return torch.native_dropout(*args)[0] if is_training and 0 < share < 1 and tensor.numel() else proceed()
    if not torch.is_autocast_enabled("cpu"):
        if func is _aten.scaled_dot_product_attention.default:
            return attention.run(gpu, *args, **kwargs)
        if func is _aten.rms_norm.default and len({tensor.dtype for tensor in tensor_arguments(args, {})}) == 1:
            return F.layer_norm(*args[:3])  # the fused kernel holds the same, but a CPU build has no backward for it
        return proceed()
    if func in _autocast_lists()[1]:
        return proceed(skips_autocast=True)
    with _compat.no_autocast():
        return _with_autocast(func, args, kwargs)


def _with_autocast(func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    def is_eligible(tensor: Tensor) -> bool:
        return tensor.is_floating_point() and tensor.dtype != torch.float64

    facts, half = operators.facts_of(func), torch.get_autocast_dtype("cpu")
    if facts.name in _RESULT_IN_FLOAT:
        if not is_eligible(args[0]) or facts.argument("dtype", args, kwargs) is not None:
            return func(*args, **kwargs)
        return func(*args[: facts.positions["dtype"]], **kwargs | {"dtype": torch.float32})
    if facts.name in _IN_WIDEST:
        dtype = torch.float32 if any(tensor.dtype == torch.float32 for tensor in tensor_arguments(args, {})) else half
    else:
        dtype = half if any(word in facts.name for word in _IN_HALF) else torch.float32
    return func(*mapped(lambda tensor: tensor.to(dtype) if is_eligible(tensor) else tensor, args), **kwargs)
