"""The operators that torch would choose on a GPU, where they hold other memory than the CPU's."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda

from ckptwrap import _compat
from ckptwrap.engine import operators
from ckptwrap.measure.dry.gpus import Gpu
from ckptwrap.measure.dry.outcomes import mapped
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

_FIRST_WITH_FLASH = 80
_WIDEST_FLASH_HEAD = 256
_ALIGNMENT = 8  # elements


@functools.cache
def _autocast_lists() -> tuple[set[Any], set[Any]]:
    """The operators on CUDA's lists alone, and those on the CPU's alone."""
    on_gpu, on_cpu = _compat.autocast_operators("cuda"), _compat.autocast_operators("cpu")
    return on_gpu - on_cpu, on_cpu - on_gpu


def operators_that_differ() -> set[Any]:
    fused = {_aten.dropout.default, _aten.rms_norm.default, _aten.scaled_dot_product_attention.default}
    return fused.union(*_autocast_lists())


def run(gpu: Gpu, func: Any, args: tuple, kwargs: dict[str, Any], proceed: Callable[..., Any]) -> Any:
    """One of `operators_that_differ`."""
    if not all(tensor.is_cpu and not tensor.is_nested for tensor in tensor_arguments(args, {})):
        return proceed()
    if func is _aten.dropout.default:
        tensor, share, is_training = args
        return torch.native_dropout(*args)[0] if is_training and 0 < share < 1 and tensor.numel() else proceed()
    if not torch.is_autocast_enabled("cpu"):
        if func is _aten.scaled_dot_product_attention.default:
            return _attention(gpu, *args, **kwargs)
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


def _attention(
    gpu: Gpu,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The first kernel that takes these arguments: flash, memory-efficient, or plain operators."""
    operands, width = (query, key, value), query.shape[-1]
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), -torch.inf)
    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in operands)
    can_fuse = all(t.dim() == 4 and len(t) == len(query) and t.numel() and t.stride(-1) == 1 for t in operands)
    has_own_heads = can_fuse and query.shape[1] == key.shape[1] == value.shape[1]
    is_recent = gpu.capability >= _FIRST_WITH_FLASH
    if (
        (has_own_heads or (can_fuse and enable_gqa))
        and (cuda.flash_sdp_enabled() or cuda.cudnn_sdp_enabled())
        and is_recent
        and mask is None
        and query.itemsize == 2
        and width == value.shape[-1] <= _WIDEST_FLASH_HEAD
        and not (is_causal and query.shape[2] != key.shape[2])
    ):
        result = _aten._scaled_dot_product_flash_attention(*map(_aligned, operands), dropout, is_causal, scale=scale)[0]
        return result if result.shape[-1] == width else result[..., :width]
    if (
        has_own_heads
        and cuda.mem_efficient_sdp_enabled()
        and query.dtype in (torch.float32, torch.float16, *[torch.bfloat16] * is_recent)
        and not any(tensor.shape[-1] * tensor.itemsize % 16 for tensor in operands)
    ):
        if mask is not None:
            mask = _aligned(mask)[..., : mask.shape[-1]].expand(*query.shape[:3], key.shape[2])
        kernel = _aten._scaled_dot_product_efficient_attention
        return kernel(*operands, mask, needs_gradient, dropout, is_causal, scale=scale)[0]
    plain = _aten._scaled_dot_product_attention_math
    return plain(*operands, mask, dropout, is_causal, scale=scale, enable_gqa=enable_gqa)[0]


def _aligned(tensor: Tensor) -> Tensor:
    missing = -tensor.shape[-1] % _ALIGNMENT
    return F.pad(tensor, (0, missing)) if missing else tensor
