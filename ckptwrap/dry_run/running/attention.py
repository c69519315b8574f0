"""The attention kernel that torch would choose on a card, by the rules in its `sdp_utils.cpp`."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda

from ckptwrap.devices.cards import Gpu

_aten = torch.ops.aten

_AMPERE, _HOPPER = 80, 90
_PREFER_CUDNN = (90, 100, 103)  # in builds with cuDNN 9.15.1 or later, such as those for CUDA 13
_SMALL_SHARED_MEMORY = (*range(86, 90), 120, 121)
_ALIGNMENT = 8  # elements


class _Attention(NamedTuple):
    """One call on a card of this capability. Each `suits_` method says whether that kernel takes it."""

    capability: int
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    dropout: float
    is_causal: bool
    enable_gqa: bool

    @property
    def operands(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.query, self.key, self.value

    @property
    def needs_gradient(self) -> bool:
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self.operands)

    def _can_fuse(self, *, shares_heads: bool) -> bool:
        query, key, value = self.operands
        if not all(t.dim() == 4 and len(t) == len(query) and t.numel() and t.stride(-1) == 1 for t in self.operands):
            return False
        if self.mask is not None and self.mask.stride(-1) != 1:
            return False
        return (shares_heads and self.enable_gqa) or query.shape[1] == key.shape[1] == value.shape[1]

    def suits_cudnn(self) -> bool:
        if not (cuda.cudnn_sdp_enabled() and self.capability >= _AMPERE and self._can_fuse(shares_heads=True)):
            return False
        if torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled():
            return False
        if self.mask is not None and (self.mask.requires_grad or self.mask.dim() not in (2, 4)):
            return False
        widths = self.query.shape[-1], self.value.shape[-1]
        is_narrow = max(widths) <= (256 if self.capability == _HOPPER else 128)
        return (
            self.query.itemsize == 2
            and (is_narrow or (self.capability // 10 == 10 and widths == (192, 128)))
            and not any(width % _ALIGNMENT for width in widths)
            and self.key.shape[2] > 1
            and not (self.query.shape[2] == 1 and self.dropout)
        )

    def suits_flash(self) -> bool:
        if not (cuda.flash_sdp_enabled() and self.capability >= _AMPERE and self._can_fuse(shares_heads=True)):
            return False
        width = self.query.shape[-1]
        has_no_backward = self.capability in _SMALL_SHARED_MEMORY and width > 192 and (width <= 224 or self.dropout > 0)
        return (
            self.mask is None
            and self.query.itemsize == 2
            and width == self.value.shape[-1] <= 256
            and not (has_no_backward and self.needs_gradient)
            and not (self.is_causal and self.query.shape[2] != self.key.shape[2])
        )

    def suits_efficient(self) -> bool:
        is_recent, dtype = self.capability >= _AMPERE, self.query.dtype
        alignment = 1 if dtype == torch.float32 and not is_recent else 16 // dtype.itemsize
        return (
            cuda.mem_efficient_sdp_enabled()
            and self._can_fuse(shares_heads=False)
            and dtype in (torch.float32, torch.float16, *[torch.bfloat16] * is_recent)
            and not any(tensor.shape[-1] % alignment for tensor in self.operands)
        )

    def kernel(self) -> str:
        """The name of the first kernel that takes the call, in torch's default order for this card."""
        suits = {
            "cudnn": self.suits_cudnn,
            "flash": self.suits_flash,
            "efficient": self.suits_efficient,
            "math": cuda.math_sdp_enabled,
        }
        order = [*suits] if self.capability in _PREFER_CUDNN else ["flash", "efficient", "math", "cudnn"]
        return next((name for name in order if suits[name]()), "math")


def run(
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
    """Run `scaled_dot_product_attention` through the operator that this card would choose."""
    call = _Attention(gpu.capability, query, key, value, mask, dropout, is_causal, enable_gqa)
    kernel, operands, width = call.kernel(), call.operands, query.shape[-1]
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), -torch.inf)
    if kernel == "flash":
        result = _aten._scaled_dot_product_flash_attention(*map(_aligned, operands), dropout, is_causal, scale=scale)[0]
        return result if result.shape[-1] == width else result[..., :width]
    if kernel == "math":
        plain = _aten._scaled_dot_product_attention_math
        return plain(*operands, mask, dropout, is_causal, scale=scale, enable_gqa=enable_gqa)[0]
    if kernel == "efficient" and mask is not None:
        mask = _aligned(mask)[..., : mask.shape[-1]].expand(*query.shape[:3], key.shape[2])
    fused = getattr(_aten, f"_scaled_dot_product_{kernel}_attention")
    return fused(*operands, mask, call.needs_gradient, dropout, is_causal, scale=scale)[0]


def _aligned(tensor: Tensor) -> Tensor:
    missing = -tensor.shape[-1] % _ALIGNMENT
    return F.pad(tensor, (0, missing)) if missing else tensor
