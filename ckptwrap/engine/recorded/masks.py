"""Stores tensors of zeros and ones, such as dropout masks, as one bit per element."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_GATHER_BITS = 0x0102040810204080  # multiplying eight bytes of 0 or 1 by this gathers them in the top byte
_BITS_OF_BYTE = torch.from_numpy((np.arange(256)[:, None] >> np.arange(8) & 1).astype(np.float32))


def pack(flat: Tensor) -> Tensor:
    count = flat.numel()
    flags = torch.empty(-(-count // 8) * 8, dtype=torch.bool, device=flat.device)
    flags[:count] = flat
    flags[count:] = False
    return flags.view(torch.int64).mul_(_GATHER_BITS).view(torch.uint8)[7::8].clone()


class Packed(NamedTuple):
    """A mask as bits, which unpacks when it is called."""

    bits: Any  # a tensor, or the ticket of an offloaded tensor
    dtype: torch.dtype

    def __call__(self) -> Tensor:
        """The mask's values, padded to a multiple of eight."""
        bits = self.bits if isinstance(self.bits, Tensor) else self.bits.get()
        return _BITS_OF_BYTE.to(bits.device, self.dtype).index_select(0, bits.int()).view(-1)
