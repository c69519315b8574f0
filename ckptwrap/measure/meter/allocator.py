"""Meters that take their figures from a device's allocator."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ckptwrap import _compat
from ckptwrap.measure.meter.base import Meter


class AllocatorMeter(Meter):
    """A meter that reads the figures that an accelerator's allocator keeps."""

    def __init__(self, device: torch.device, repeatable: bool) -> None:
        super().__init__()
        self._device, self._repeatable = device, repeatable
        self._start = self._allocations = 0
        self._read()
        self._start, self.level, self._peak = self.level, 0, None

    def _read(self) -> None:
        stats = _compat.take_allocator_stats(self._device)
        allocated, requested = stats["allocated_bytes"], stats["requested_bytes"]
        counted, offset = allocated["all"], -self._start
        if self._repeatable and requested["all"]["peak"]:  # not every allocator counts requests
            counted = requested["all"]
            offset -= stats["active_bytes"]["all"]["current"] - allocated["all"]["current"]  # freed, awaiting a stream
            offset += allocated["small_pool"]["current"] - requested["small_pool"]["current"]
        peak, allocations = counted["peak"] + offset, stats["allocation"]["all"]["allocated"]
        if allocations != self._allocations or peak > self.level:
            self._peak = peak if self._peak is None else max(self._peak, peak)
        self.level, self._allocations = counted["current"] + offset, allocations

    def exempt(self, gradient: Tensor, nbytes: int) -> None:
        if gradient.device == self._device:
            super().exempt(gradient, nbytes)

    def _take_off(self, nbytes: int) -> None:
        self._read()
        self._start += nbytes
        self.level -= nbytes

    def _close(self) -> None:
        self._read()
        super()._close()


class LogMeter(Meter):
    """A meter that logs every event of the CPU's allocator, and reads the log afterwards."""

    def __init__(self) -> None:
        super().__init__()
        self._skipped = [0]  # the number of empty intervals before each mark, and after the last mark
        self._taken_off: list[int | None] = []  # exempt bytes at each mark in the log, or None if it ends an interval

    @contextmanager
    def running(self) -> Iterator[None]:
        _compat.start_allocation_log()
        try:
            yield
        finally:
            skipped, taken_off = iter(self._skipped), iter(self._taken_off)
            self._close_empty(next(skipped))
            for event in _compat.finish_allocation_log():
                if event is not None:
                    self.change(event)
                elif (nbytes := next(taken_off)) is not None:
                    self.level -= nbytes
                else:
                    self._close()
                    self._close_empty(next(skipped))

    def _take_off(self, nbytes: int) -> None:
        _compat.mark_allocation_log()
        self._taken_off.append(nbytes)

    def skip(self) -> int:
        self._skipped[-1] += 1
        self.now += 1
        return self.now

    def mark(self) -> int:
        _compat.mark_allocation_log()
        self._taken_off.append(None)
        self._skipped.append(0)
        self.now += 1
        return self.now
