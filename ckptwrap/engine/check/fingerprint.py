"""Samples of forward's tensors, and their comparison with those that backward gets."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ckptwrap.engine import messages
from ckptwrap.engine.check import comparison, sampling, waiting
from ckptwrap.snapshot.history import History

_sample_in_host_memory = sampling.sample_in_host_memory


class Fingerprint:
    """Samples of some tensors on one device, which a call has saved.

    `positions` are their places among the call's saved tensors. Each entry of `metadata` starts with a saved dtype.
    """

    __slots__ = ("history", "metadata", "name", "positions", "samples")

    def __init__(
        self,
        name: str,
        positions: list[int],
        tensors: list[Tensor],
        history: History | None = None,
        metadata: Sequence = (),
    ) -> None:
        self.name, self.positions, self.history, self.metadata = name, positions, history, metadata
        is_queued = waiting.is_queued(tensors[0])
        self.samples: Any = sampling.sample_on_device(tensors) if is_queued else [*map(_sample_in_host_memory, tensors)]

    def check(self, tensors: list[Tensor], *, at_once: bool = False) -> None:
        """Raise a ReplayError, now or before this backward ends, if these tensors are not those of forward."""
        if type(self.samples) is not list:
            again, lease = sampling.sample_on_device(tensors)
            compare = functools.partial(self._compare_joined, sampling.layouts_of(tensors), again.device, lease)
            waiting.unless_equal(self.samples[0], again, compare, at_once=at_once)
        elif (samples := [*map(_sample_in_host_memory, tensors)]) != self.samples:
            self._compare(self.samples, samples, [tensor.dtype for tensor in tensors], tensors[0].device)

    def _compare_joined(self, layouts: list, device: torch.device, _lease: Any, *both: np.ndarray) -> None:
        forward, replay = (sampling.split(joined, layouts) for joined in both)
        self._compare(forward, replay, [dtype for dtype, _ in layouts], device)

    def _compare(self, forward: list[bytes], replay: list[bytes], dtypes: list, device: torch.device) -> None:
        """Raise if the samples differ. After one tensor is rounded otherwise, later tensors may differ by much more."""
        history = self.history or History()
        tolerance = comparison.tolerance_of({*dtypes, *(own[0] for own in self.metadata if own is not None)}, device)
        for position, dtype, *samples in zip(self.positions, dtypes, forward, replay):
            if samples[0] != samples[1]:
                first, second = (sampling.values_of(sample, dtype) for sample in samples)
                if position > history.rounds_from:
                    is_wrong = comparison.differ_grossly(first, second)
                else:
                    is_wrong = comparison.differ(first, second, tolerance)
                if is_wrong:
                    raise messages.values_differ(self.name, position)
                history.rounds_from = min(history.rounds_from, position)
