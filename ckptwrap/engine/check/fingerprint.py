"""Samples of forward's tensors, and their comparison with those that backward gets.

A CPU's are compared at once. An accelerator's wait there until backward ends, or an optimizer is about to step, and
are then read together, so that the host waits for the device once.
"""

import collections
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ckptwrap import _compat
from ckptwrap.engine import messages
from ckptwrap.engine.check import comparison, sampling
from ckptwrap.snapshot import optimizers

_sample_in_host_memory = sampling.sample_in_host_memory


class Fingerprint:
    """Samples of some tensors with one dtype and device, which a call has saved.

    `positions` are theirs among its saved tensors, and `metadata` has the dtype of each of those first.
    """

    __slots__ = ("metadata", "name", "positions", "samples")

    def __init__(self, name: str, positions: list[int], tensors: list[Tensor], metadata: Sequence = ()) -> None:
        self.name, self.positions, self.metadata = name, positions, metadata
        self.samples: Any = (
            sampling.sample_on_device(tensors) if is_queued(tensors[0]) else [*map(_sample_in_host_memory, tensors)]
        )

    def check(self, tensors: list[Tensor], *, at_once: bool = False) -> None:
        """Raise a ReplayError, now or before this backward ends, if these tensors are not those of forward."""
        if type(self.samples) is not list:
            pair = _Pair(self, sampling.sample_on_device(tensors), [*map(sampling.rows_of, tensors)])
            is_now = at_once or (backward := _compat.backward_id()) == -1
            _compare([pair]) if is_now else _waiting_in(backward).append(pair)
        elif (again := [*map(_sample_in_host_memory, tensors)]) != self.samples:
            for position, forward, replay in zip(self.positions, self.samples, again):
                self.compare(position, forward, replay, tensors[0])

    def compare(self, position: int, forward: bytes, replay: bytes, like: Tensor) -> None:
        """Raise a ReplayError if two samples of one tensor differ by more than rounding."""
        if forward == replay:
            return
        dtypes = {like.dtype, *(own[0] for own in self.metadata if own is not None)}
        first, second = (sampling.values_of(sample, like.dtype) for sample in (forward, replay))
        if comparison.differ(first, second, comparison.tolerance_of(dtypes, like.device)):
            raise messages.values_differ(self.name, position)


def is_queued(tensor: Tensor) -> bool:
    """Whether the host would have to wait to read it."""
    return not tensor.is_cpu


class _Pair(NamedTuple):
    """A fingerprint and the replay's samples, of which each tensor has so many rows."""

    forward: Fingerprint
    replay: Tensor
    rows: list[int]


class _Waiting:
    """The pairs of one backward. Only its callback holds this, so one that fails leaves nothing behind."""

    def __init__(self) -> None:
        self.pairs: list[_Pair] = []

    def __call__(self) -> None:
        pairs, self.pairs = self.pairs, []
        _compare(pairs)


_waiting: "weakref.WeakValueDictionary[int, _Waiting]" = weakref.WeakValueDictionary()


def _waiting_in(backward: int) -> list[_Pair]:
    if (waiting := _waiting.get(backward)) is None:
        waiting = _waiting[backward] = _Waiting()
        _compat.after_backward(waiting)
        optimizers.before_steps.add(_compare_those_waiting)
    return waiting.pairs


def _compare_those_waiting() -> None:
    """For an optimizer that steps inside backward."""
    if (waiting := _waiting.get(_compat.backward_id())) is not None:
        waiting()


def _compare(pairs: list[_Pair]) -> None:
    groups: dict[torch.device, dict[torch.dtype, list[_Pair]]] = collections.defaultdict(dict)
    for pair in pairs:
        groups[pair.replay.device].setdefault(pair.replay.dtype, []).append(pair)
    for by_dtype in groups.values():
        for own, (forward, replay) in zip(by_dtype.values(), _on_host(by_dtype.values())):
            if not np.array_equal(forward, replay):
                _compare_each(own, forward, replay)


def _on_host(groups: Iterable[list[_Pair]]) -> list[list[np.ndarray]]:
    """For each group, the bytes of forward's samples and of the replay's, all from one copy off their device."""
    with _compat.no_dispatch_modes(), _compat.no_function_modes(), _compat.no_autocast():
        samples = ([pair.forward.samples for pair in own] + [pair.replay for pair in own] for own in groups)
        joined = [torch.cat(own, 1).contiguous().view(torch.uint8) for own in samples]
        parts = read(torch.cat([each.view(-1) for each in joined])).split([each.numel() for each in joined])
        return [np.split(part.view(like.shape).numpy(), 2, 1) for part, like in zip(parts, joined)]


def read(tensor: Tensor) -> Tensor:
    """The check's one wait for the device."""
    return tensor.cpu()


def _compare_each(pairs: list[_Pair], forward: np.ndarray, replay: np.ndarray) -> None:
    end = 0
    for fingerprint, samples, heights in pairs:
        for position, rows in zip(fingerprint.positions, heights):
            start, end = end, end + rows
            fingerprint.compare(position, forward[:, start:end].tobytes(), replay[:, start:end].tobytes(), samples)
