"""Reads what the checks of one backward need from an accelerator, all together, so that the host waits once.

That happens when backward ends, or when an optimizer is about to step inside it.
"""

import weakref
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ckptwrap import _compat
from ckptwrap.snapshot import memory


class _Pair(NamedTuple):
    """Two contiguous tensors of bytes, and the function to call with their contents if they differ."""

    expected: Tensor
    found: Tensor
    on_difference: Callable[[np.ndarray, np.ndarray], None]


class _Waiting:
    """The pairs of one backward.

    Only autograd's callback holds them, so a backward that fails leaves nothing behind.
    """

    def __init__(self) -> None:
        self.pairs: list[_Pair] = []
        self._use = _compat.in_use(_READ_BEFORE_STEPS)

    def __call__(self) -> None:
        pairs, self.pairs = self.pairs, []
        _compare(pairs)


_waiting: "weakref.WeakValueDictionary[int, _Waiting]" = weakref.WeakValueDictionary()


def is_queued(tensor: Tensor) -> bool:
    """Whether the host would have to wait for a device to read the tensor."""
    return not tensor.is_cpu


def unless_equal(expected: Tensor, found: Tensor, on_difference: Callable, *, at_once: bool = False) -> None:
    """Call `on_difference` with the bytes of two tensors if they differ, before this backward ends."""
    pair = _Pair(expected, found, on_difference)
    if at_once or (backward := _compat.backward_id()) == -1 or not is_queued(found):
        return _compare([pair])
    if (waiting := _waiting.get(backward)) is None:
        waiting = _waiting[backward] = _Waiting()
        _compat.after_backward(waiting)
    waiting.pairs.append(pair)


def refuse_if(flag: Tensor, error: Exception) -> None:
    """Raise `error` if a flag is set, before this backward ends."""

    def refuse(*_: object) -> None:
        raise error

    unless_equal(torch.zeros_like(flag), flag, refuse)


def _before_a_step(_optimizer: object) -> None:
    if (waiting := _waiting.get(_compat.backward_id())) is not None:
        waiting()


_READ_BEFORE_STEPS = _compat.before_optimizer_steps(_before_a_step)


def _compare(pairs: list[_Pair]) -> None:
    with _compat.no_dispatch_modes(), _compat.no_function_modes():
        tensors = [tensor for pair in pairs for tensor in pair[:2]]
        storages = {_compat.storage_address(tensor): tensor.untyped_storage() for tensor in tensors}
        copies = dict(zip(storages, read([*map(memory.bytes_of, storages.values())])))
        on_host = [copies[_compat.storage_address(t)][t.storage_offset() :][: t.numel()] for t in tensors]
    for pair, expected, found in zip(pairs, on_host[::2], on_host[1::2]):
        if not np.array_equal(expected, found):
            pair.on_difference(expected, found)


def read(tensors: list[Tensor]) -> list[np.ndarray]:
    """Copy tensors to the host with one wait for each device: only a device's last copy blocks."""
    last = {tensor.device: tensor for tensor in tensors}
    copies = [tensor.to("cpu", non_blocking=tensor is not last[tensor.device]) for tensor in tensors]
    return [copy.numpy() for copy in copies]
