"""Samples of forward's tensors, and their comparison with those that backward gets."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ckptwrap.engine import messages
from ckptwrap.engine.check import comparison, sampling, waiting

_sample_in_host_memory = sampling.sample_in_host_memory


class Fingerprint:
    """Samples of some tensors with one dtype and device, which a call has saved.

    `positions` are theirs among its saved tensors, and `metadata` has the dtype of each of those first.
    """

    __slots__ = ("metadata", "name", "positions", "samples")

    def __init__(self, name: str, positions: list[int], tensors: list[Tensor], metadata: Sequence = ()) -> None:
        self.name, self.positions, self.metadata = name, positions, metadata
        self.samples: Any = (
            sampling.sample_on_device(tensors)
            if waiting.is_queued(tensors[0])
            else [*map(_sample_in_host_memory, tensors)]
        )

    def check(self, tensors: list[Tensor], *, at_once: bool = False) -> None:
        """Raise a ReplayError, now or before this backward ends, if these tensors are not those of forward."""
        if type(self.samples) is not list:
            compare = functools.partial(_compare_rows, self, [*map(sampling.rows_of, tensors)])
            waiting.unless_equal(self.samples, sampling.sample_on_device(tensors), compare, at_once=at_once)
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


def _compare_rows(fingerprint: Fingerprint, heights: list[int], forward: np.ndarray, replay: np.ndarray) -> None:
    """For the joined samples of tensors with so many rows each, as bytes."""
    for position, (start, end) in zip(fingerprint.positions, itertools.pairwise([0, *itertools.accumulate(heights)])):
        first, second = (each.reshape(sampling.RUNS, sum(heights), -1)[:, start:end] for each in (forward, replay))
        fingerprint.compare(position, first.tobytes(), second.tobytes(), fingerprint.samples)
