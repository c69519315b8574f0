"""Takes a small sample of some of a call's saved tensors, at the same places in forward and in backward.

A sample is a few runs of neighbouring rows, and a few columns of each. Neighbouring rows show when tokens have only
moved along, as they do in a buffer that is sorted by expert once another token joins it.
"""

import ctypes
import functools
import itertools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ckptwrap import _compat, devices
from ckptwrap.engine.check import room

RUNS, MOST_ROWS, COLUMNS = 4, 32, 8
DTYPES = frozenset({torch.float64, torch.float32, torch.float16, torch.bfloat16})

# One tensor is sampled per this many saved bytes, so the check's launches hide behind the call's kernels.
_BYTES_PER_SAMPLE = 32 * 2**20
_MOST_SAMPLES = 16

_turns = itertools.count()


def is_possible(tensor: Tensor) -> bool:
    """Whether samples can be read here. They cannot where tensors have no values, or reading compiles a graph."""
    if not devices.of(devices.CPU).has_values:
        return False
    if tensor.is_cpu or tensor.is_cuda:
        return tensor.is_cpu or not torch.cuda.is_current_stream_capturing()
    return tensor.device.type not in ("meta", "xla", "lazy")


def spacing(checked: tuple[int, int] | None, least: float = 1) -> tuple[int, int]:
    """The first eligible tensor to sample in this call, and the distance from each sampled tensor to the next.

    A first call has all its tensors sampled. Later calls take turns, so that a lasting fault is soon found.
    `checked` has the number and bytes of the last call's tensors. A small call samples `least` tensors on average.
    """
    if checked is None:
        return 0, 1
    count, nbytes = checked
    distance = math.ceil(count / min(least + nbytes // _BYTES_PER_SAMPLE, _MOST_SAMPLES)) or 1
    # Multiplying by the golden ratio keeps a block's turns apart, whatever the number of blocks.
    return int(next(_turns) * 0.618033988749895 % 1 * distance), distance


def can_sample(tensor: Tensor) -> bool:
    is_plain = type(tensor) is Tensor and tensor.dtype in DTYPES and tensor.layout is torch.strided
    return is_plain and not tensor.is_nested and tensor.data_ptr() != 0  # an empty or freed tensor has a null address


@functools.lru_cache(maxsize=4096)
def _places(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    """The shape, strides and added offset of a sample. Its runs lie along the tensor's diagonal, clear of its ends."""
    dimensions = [*zip(shape, strides)]
    width, across = dimensions.pop() if len(shape) > 1 else (1, 0)
    *outer, (height, down) = [(1, 0), *(dimension for dimension in dimensions if dimension[0] != 1)]
    while outer and outer[-1][1] == height * down:  # the rows go on from one index of the batch to the next
        height *= outer.pop()[0]
    rows, half = min(height, MOST_ROWS), COLUMNS // 2
    # The columns are taken in two halves, which overlap in a narrow tensor.
    apart = width // COLUMNS or int(width >= half)
    halves_apart = min(apart * half or 1, width - 1 - apart * (half - 1))
    room = [*((size - 1, stride) for size, stride in outer), (height - rows, down)]
    room.append((width - 1 - halves_apart - apart * (half - 1), across))
    step = sum((free + 1) // RUNS * stride for free, stride in room)
    offset = sum((free + 1) // (2 * RUNS) * stride for free, stride in room)
    return (RUNS, rows, 2, half), (step, down, halves_apart * across, apart * across), offset


def sample_on_device(tensors: list[Tensor]) -> tuple[Tensor, room.Lease]:
    """The samples of tensors on one device as bytes, with the lease that keeps them. Each dtype takes one kernel."""
    with _compat.no_dispatch_modes(), _compat.no_function_modes(), _compat.below_autograd():
        views: dict[torch.dtype, list[Tensor]] = {}
        for tensor in tensors:
            shape, strides, offset = _places(tensor.shape, tensor.stride())
            views.setdefault(tensor.dtype, []).append(
                tensor.as_strided(shape, strides, tensor.storage_offset() + offset)
            )
        sizes = [sum([view.nbytes for view in own]) for own in views.values()]
        lease, start = room.take(tensors[0].device, sum(sizes))
        whole, start = lease.page[start : start + sum(sizes)], 0
        for (dtype, own), nbytes in zip(views.items(), sizes):
            torch.cat(own, 1, out=whole[start : start + nbytes].view(dtype).view(RUNS, -1, 2, COLUMNS // 2))
            start += nbytes
        return whole, lease


def layouts_of(tensors: list[Tensor]) -> list[tuple[torch.dtype, int]]:
    """The dtype and the number of rows of each tensor's sample."""
    return [(tensor.dtype, _places(tensor.shape, tensor.stride())[0][1]) for tensor in tensors]


def split(joined: np.ndarray, layouts: list[tuple[torch.dtype, int]]) -> list[bytes]:
    """Each tensor's sample, from what `sample_on_device` made."""
    samples = [b""] * len(layouts)
    for dtype in dict.fromkeys(dtype for dtype, _ in layouts):
        own = [(index, rows) for index, (other, rows) in enumerate(layouts) if other is dtype]
        group, joined = np.split(joined, [RUNS * sum(rows for _, rows in own) * COLUMNS * dtype.itemsize])
        group = group.reshape(RUNS, -1, COLUMNS * dtype.itemsize)
        for index, rows in own:
            samples[index], group = group[:, :rows].tobytes(), group[:, rows:]
    return samples


def values_of(sample: bytes, dtype: torch.dtype) -> np.ndarray:
    """A sample's values, as an array of runs, rows and columns."""
    with _compat.no_dispatch_modes(), _compat.no_function_modes():
        return torch.frombuffer(bytearray(sample), dtype=dtype).double().view(RUNS, -1, COLUMNS).numpy()


def sample_in_host_memory(tensor: Tensor) -> bytes:
    """The sample of a CPU tensor. It takes nothing from torch's allocator, so every call has the same peak."""
    shape, dtype, offset, strides = _places_in_bytes(tensor.shape, tensor.stride(), tensor.itemsize)
    return np.ndarray(shape, dtype, _ANY_MEMORY.from_address(tensor.data_ptr()), offset, strides).tobytes()


@functools.lru_cache(maxsize=4096)
def _places_in_bytes(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple:
    sizes, steps, offset = _places(shape, strides)
    return sizes, np.dtype(f"i{itemsize}"), offset * itemsize, tuple(step * itemsize for step in steps)


_ANY_MEMORY: Any = ctypes.c_char * 2**46  # any size will do, since a sample lies within its tensor
