"""How long an operator keeps its device busy, and how long the host takes to issue one."""

import functools
import time
import timeit
from collections.abc import Callable
from typing import Any

import torch

from ckptwrap import _compat

_SHORTEST_KERNEL_SECONDS = 2e-6
_LAUNCHES = 50


def timed(
    device: torch.device, func: Any, args: Any, kwargs: dict[str, Any], *, is_operator: bool = True
) -> tuple[Any, Callable[[], float]]:
    """The result, and a function that tells the seconds once the device has caught up."""
    if device.type == "cpu":
        start = time.perf_counter()
        result = func(*args, **kwargs)
        seconds = time.perf_counter() - start
        return result, lambda: seconds
    before, after = (torch.Event(device, enable_timing=True) for _ in range(2))
    stream = torch.accelerator.current_stream(device)
    is_idle = is_operator and stream.query()  # then the events also span the wait for the host
    before.record(stream)
    start = time.perf_counter()
    result = func(*args, **kwargs)
    waited = time.perf_counter() - start if is_idle else 0.0
    after.record(stream)
    return result, lambda: max(before.elapsed_time(after) / 1000 - waited, _SHORTEST_KERNEL_SECONDS)


@functools.cache
def launch_seconds(device: torch.device) -> float | None:
    """None for the CPU, which has no queue."""
    if device.type == "cpu":
        return None
    with _compat.no_dispatch_modes(), _compat.no_function_modes():
        tiny = torch.zeros(1, device=device)
        return min(timeit.repeat(lambda: tiny + tiny, number=_LAUNCHES, repeat=10)) / _LAUNCHES
