"""The device that a dry run stands for, and how long its kernels are predicted to take."""

import functools
import timeit
from typing import Any

import torch

from ckptwrap import _compat
from ckptwrap.devices.cards import Gpu

# Typical shares of a datasheet's peaks.
_OF_PEAK_FLOPS, _OF_PEAK_BANDWIDTH = 0.7, 0.8
_SHORTEST_KERNEL_SECONDS = 2e-6
_GPU_GRAIN_BYTES = 512
_SIDE, _COPIED_BYTES = 384, 2**24  # of what this machine's rates are measured on


class Hardware:
    """A GPU or, for None, this machine's CPU. Dry runs for the same one share what they learn of its kernels."""

    def __init__(self, gpu: Gpu | None) -> None:
        self.gpu = gpu
        self.grain_bytes = 1 if gpu is None else _GPU_GRAIN_BYTES
        self.outcomes: dict[tuple, Any] = {}  # by the signature of a call

    def seconds(self, flops: float, moved_bytes: int, dtype: torch.dtype) -> float:
        """By a roofline: a kernel waits for arithmetic or for memory, whichever is slower."""
        if self.gpu is None:
            return max(flops and flops / _cpu_flops(dtype), moved_bytes / _cpu_bandwidth())
        rate = self.gpu.half_flops if dtype.itemsize <= 2 and self.gpu.supports(dtype) else self.gpu.float_flops
        moving = moved_bytes / (_OF_PEAK_BANDWIDTH * self.gpu.bytes_per_second)
        return max(flops / (_OF_PEAK_FLOPS * rate), moving, _SHORTEST_KERNEL_SECONDS)

    def link_bandwidth(self) -> float:
        return float("inf") if self.gpu is None else _OF_PEAK_BANDWIDTH * self.gpu.link_bytes_per_second


@functools.cache
def _cpu_flops(dtype: torch.dtype) -> float:
    with _compat.own_kernels():
        matrix = torch.ones(_SIDE, _SIDE, dtype=dtype if dtype.is_floating_point else torch.float32, device="cpu")
        return 2 * _SIDE**3 / min(timeit.repeat(lambda: matrix @ matrix.T, number=1, repeat=3))


@functools.cache
def _cpu_bandwidth() -> float:
    with _compat.own_kernels():
        source, copy = torch.ones(2, _COPIED_BYTES, dtype=torch.uint8, device="cpu")
        return 2 * _COPIED_BYTES / min(timeit.repeat(lambda: copy.copy_(source), number=1, repeat=3))
