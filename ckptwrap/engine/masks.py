"""Tensors of zeros and ones, such as dropout masks, stored as one bit per element."""

import functools

import torch
from torch import Tensor

_GATHER_BITS = 0x0102040810204080  # times eight bytes of 0 or 1, it leaves those eight bits in the top byte


def pack(flat: Tensor) -> Tensor:
    count = flat.numel()
    flags = torch.empty(-(-count // 8) * 8, dtype=torch.bool, device=flat.device)
    flags[:count] = flat
    flags[count:] = False
    return flags.view(torch.int64).mul_(_GATHER_BITS).view(torch.uint8)[7::8].clone()


@functools.cache
def _rows() -> list[list[int]]:
    return [[byte >> bit & 1 for bit in range(8)] for byte in range(256)]


@functools.cache
def _table(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(_rows(), dtype=dtype, device=device)


def unpack(bits: Tensor, dtype: torch.dtype) -> Tensor:
    """The values, padded to a multiple of eight."""
    return _table(dtype, bits.device).index_select(0, bits.int()).view(-1)
