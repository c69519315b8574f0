"""Tensor memory over time. Marks cut time into intervals, and each interval gets its peak and its final level."""

import concurrent.futures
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
    """Counts bytes above the level at its creation, while `running()`. `finish()` closes the last interval."""

    def __init__(self) -> None:
        self.now = 0  # the interval that is open
        self.peaks: list[int] = []  # right after an allocation, or else at the end
        self.levels: list[int] = []
        self._level = 0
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

    def exempt(self, gradient: Tensor | None) -> None:
        """Stop counting a tensor that has become a parameter's gradient."""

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
    """An accelerator's allocator keeps the figures itself."""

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

    def exempt(self, gradient: Tensor | None) -> None:
        if gradient is not None and gradient.device == self._device:
            self._read()
            self._start += memory.size_of(gradient)
            self._level -= memory.size_of(gradient)

    def _close(self) -> None:
        self._read()
        super()._close()


class _LogMeter(Meter):
    """Every event of the CPU allocator, read afterwards."""

    def __init__(self) -> None:
        super().__init__()
        self._skipped = [0]  # before each mark, and after the last

    @contextmanager
    def running(self) -> Iterator[None]:
        _compat.start_allocation_log()
        try:
            yield
        finally:
            skipped = iter(self._skipped)
            self._close_empty(next(skipped))
            for event in _compat.finish_allocation_log():
                if event is None:
                    self._close()
                    self._close_empty(next(skipped))
                else:
                    self._change(event)

    def skip(self) -> int:
        self._skipped[-1] += 1
        self.now += 1
        return self.now

    def mark(self) -> int:
        _compat.mark_allocation_log()
        self._skipped.append(0)
        self.now += 1
        return self.now


class _StorageMeter(Meter):
    """Follows the storages that operators return, for when the allocator's log is taken or cannot be left on."""

    def __init__(self) -> None:
        super().__init__()
        self._live: dict[int, weakref.ref] = {}
        self._scratch: dict[Hashable, int] = {}

    def running(self) -> AbstractContextManager:
        return _Counting(self)

    def notice(self, tensors: Iterable[Any]) -> None:
        for tensor in memory.dense_tensors(tensors):
            if tensor.is_cpu and id(storage := tensor.untyped_storage()) not in self._live:
                self._follow(storage)

    def exempt(self, gradient: Tensor | None) -> None:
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
    def __init__(self, meter: _StorageMeter) -> None:
        super().__init__()
        self._meter = meter

    @_compat.untraced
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
    if device.type != "cpu":
        return _AllocatorMeter(device, repeatable)
    return _StorageMeter() if in_pieces or _compat.profiler_is_running() else _LogMeter()
