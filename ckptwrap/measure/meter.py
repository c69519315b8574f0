"""Tensor memory over time. Marks cut time into intervals, and each interval gets its peak and its final level."""

import concurrent.futures
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ckptwrap import _compat
from ckptwrap.engine import operators
from ckptwrap.snapshot import memory


class Meter:
    """A count of bytes above the level at its creation, while `running()`. `finish()` closes the last interval."""

    grain_bytes = 0  # exempt bytes may add up to this before they come off, where that is slow

    def __init__(self) -> None:
        self.now = 0  # the interval that is open
        self.peaks: list[int] = []  # right after an allocation, or else at the end
        self.levels: list[int] = []
        self._level = self._exempt_bytes = 0
        self._peak: int | None = None

    def running(self) -> AbstractContextManager:
        return nullcontext()

    def mark(self) -> int:
        """Close the open interval and return the number of the next."""
        self._close()
        self.now += 1
        return self.now

    def skip(self) -> int:
        """A cheaper `mark`: what has happened since the last real one counts for the new interval."""
        self._close_empty(1)
        self.now += 1
        return self.now

    def _close_empty(self, count: int) -> None:
        levels = (self.levels[-1:] or [0]) * count
        self.levels += levels
        self.peaks += levels

    def notice(self, tensors: Iterable[Any]) -> None:
        """Count tensors that were made while the meter was not running."""

    def exempt(self, gradient: Tensor, nbytes: int) -> None:
        """Stop counting the bytes that have become a parameter's gradient."""
        self._exempt_bytes += nbytes
        if self._exempt_bytes > self.grain_bytes:
            self._take_off(self._exempt_bytes)
            self._exempt_bytes = 0

    def _take_off(self, nbytes: int) -> None:
        self._level -= nbytes

    def finish(self) -> int:
        self._close()
        return max(0, *self.peaks)

    def _change(self, nbytes: int) -> None:
        self._level += nbytes
        if nbytes > 0 and (self._peak is None or self._level > self._peak):
            self._peak = self._level

    def _close(self) -> None:
        self.peaks.append(self._level if self._peak is None else self._peak)
        self.levels.append(self._level)
        self._peak = None


class _AllocatorMeter(Meter):
    """A meter that reads the figures that an accelerator's allocator keeps."""

    def __init__(self, device: torch.device, repeatable: bool) -> None:
        super().__init__()
        self._device, self._repeatable = device, repeatable
        self._start = self._allocations = 0
        self._read()
        self._start, self._level, self._peak = self._level, 0, None

    def _read(self) -> None:
        stats = _compat.take_allocator_stats(self._device)
        allocated, requested = stats["allocated_bytes"], stats["requested_bytes"]
        counted, offset = allocated["all"], -self._start
        if self._repeatable and requested["all"]["peak"]:  # not every allocator counts requests
            counted = requested["all"]
            offset -= stats["active_bytes"]["all"]["current"] - allocated["all"]["current"]  # freed, awaiting a stream
            offset += allocated["small_pool"]["current"] - requested["small_pool"]["current"]
        peak, allocations = counted["peak"] + offset, stats["allocation"]["all"]["allocated"]
        if allocations != self._allocations or peak > self._level:
            self._peak = peak if self._peak is None else max(self._peak, peak)
        self._level, self._allocations = counted["current"] + offset, allocations

    def exempt(self, gradient: Tensor, nbytes: int) -> None:
        if gradient.device == self._device:
            super().exempt(gradient, nbytes)

    def _take_off(self, nbytes: int) -> None:
        self._read()
        self._start += nbytes
        self._level -= nbytes

    def _close(self) -> None:
        self._read()
        super()._close()


class _LogMeter(Meter):
    """A meter that logs every event of the CPU's allocator, and reads the log afterwards."""

    def __init__(self) -> None:
        super().__init__()
        self._skipped = [0]  # before each mark, and after the last
        self._taken_off: list[int | None] = []  # at each mark in the log; None where it ends an interval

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
                    self._change(event)
                elif (nbytes := next(taken_off)) is not None:
                    self._level -= nbytes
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


class _StorageMeter(Meter):
    """A meter that follows the storages that operators return, for where the allocator cannot be asked."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._live: dict[int, weakref.ref] = {}
        self._scratch: dict[Hashable, int] = {}

    def running(self) -> AbstractContextManager:
        return _Counting(self)

    def notice(self, tensors: Iterable[Any]) -> None:
        for tensor in memory.dense_tensors(tensors):
            if tensor.device == self._device and id(storage := tensor.untyped_storage()) not in self._live:
                self._follow(storage)

    def exempt(self, gradient: Tensor, nbytes: int) -> None:
        for storage in (tensor.untyped_storage() for tensor in memory.dense_tensors(gradient)):
            if self._live.pop(id(storage), None) is not None:
                self._change(-storage.nbytes())

    def _follow(self, storage: torch.UntypedStorage) -> None:
        key, nbytes, meter = id(storage), storage.nbytes(), weakref.ref(self)

        def freed(_: weakref.ref) -> None:
            if (alive := meter()) is not None and alive._live.pop(key, None) is not None:
                alive._change(-nbytes)

        self._live[key] = weakref.ref(storage, freed)
        self._change(nbytes)

    def run(self, func: Any, args: Any, kwargs: dict[str, Any], kernel: Callable[..., Any]) -> Any:
        facts = operators.facts_of(func)
        if facts.is_view:
            return func(*args, **kwargs)
        inputs = memory.dense_tensors((args, kwargs))
        if _may_need_scratch(func, facts, args, kwargs, inputs):
            key = func, tuple((tensor.dtype, tensor.shape, tensor.stride()) for tensor in inputs)
            if key not in self._scratch:
                self._scratch[key] = _prober.submit(_peak_of_operator, func, args, kwargs).result()
            self._change(self._scratch[key])
            self._change(-self._scratch[key])
        result = kernel(*args, **kwargs)
        own = {id(tensor.untyped_storage()) for tensor in inputs}
        self.notice([tensor for tensor in memory.dense_tensors(result) if id(tensor.untyped_storage()) not in own])
        return result


class _Counting(_compat.DispatchMode):
    """The mode that shows each operator to a `_StorageMeter`."""

    def __init__(self, meter: _StorageMeter) -> None:
        super().__init__()
        self._meter = meter

    @_compat.skipped_by_compiler
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(cls, "__tensor_flatten__") for cls in types):
            return NotImplemented  # it comes back as operators on plain tensors
        if not types and _compat.can_step_into(func, args):  # its temporaries, such as a dequantised weight
            with self:
                return self._meter.run(func, args, kwargs or {}, _compat.cpu_kernel_of(func))
        return self._meter.run(func, args, kwargs or {}, func)


_prober = concurrent.futures.ThreadPoolExecutor(1, "ckptwrap-scratch")


def _may_need_scratch(func: Any, facts: operators.Facts, args: Any, kwargs: dict, inputs: list[Tensor]) -> bool:
    """Whether an operator may allocate more than its results, and can safely run a second time to find out."""
    if not facts.is_builtin or facts.allocates or facts.written(args, kwargs) or facts.draws(args, kwargs):
        return False
    if sum(map(memory.size_of, inputs)) < 2**12 or not all(tensor.is_cpu for tensor in inputs):
        return False
    dtypes = {tensor.dtype for tensor in inputs}
    if facts.kind == "matmul" and dtypes == {torch.float32}:
        return not all(
            tensor.dim() < 2 or (1 in tensor.stride()[-2:] and 0 not in tensor.stride()) for tensor in inputs
        )
    return torch.Tag.pointwise not in func.tags or len(dtypes) > 1


def _peak_of_operator(func: Any, args: Any, kwargs: dict[str, Any]) -> int:
    """Runs on a thread of its own, whose allocation log is free."""
    meter = _LogMeter()
    with meter.running(), _compat.below_autograd():
        func(*args, **kwargs)
    return meter.finish()


def device_of(model: nn.Module) -> torch.device:
    """Where the step's memory is: the accelerator that holds weights, or else the CPU."""
    devices = {parameter.device for parameter in model.parameters()} - {torch.device("cpu")}
    if len(devices) > 1 or any(device.type == "meta" for device in devices):
        names = ", ".join(sorted(map(str, devices)))
        raise ValueError(f"a budget covers one real device, but this model is on {names}. Plan each part on its own.")
    return next(iter(devices), torch.device("cpu"))


def meter_for(device: torch.device, *, in_pieces: bool = False, repeatable: bool = False) -> Meter:
    """`in_pieces` gives one whose `running()` may be entered many times, also within backward.

    `repeatable` leaves out the slack in an accelerator's large blocks, which depends on what it has cached.
    """
    if device.type == "cpu":
        return _StorageMeter(device) if in_pieces or _compat.profiler_is_running() else _LogMeter()
    try:
        return _AllocatorMeter(device, repeatable)
    except RuntimeError:  # as for MPS in older releases of torch
        if device.type == "cuda":
            raise
    warnings.warn(
        f"torch keeps no peak for {device}, so memory that a kernel takes inside is not counted.", stacklevel=2
    )
    return _StorageMeter(device)
